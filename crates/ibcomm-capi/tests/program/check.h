/* What the scenarios share. Each runs on every rank, and a failed check ends that rank. */
#pragma once

#include <ibcomm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 4 };
/* In seconds. A rank that hangs ends then. */
enum { LONGEST_SCENARIO = 180 };

#define CHECK(holds)                                                                               \
    do {                                                                                           \
        if (!(holds)) {                                                                            \
            fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #holds,             \
                    ibcomm_last_error());                                                          \
            exit(EXIT_FAILURE);                                                                    \
        }                                                                                          \
    } while (0)

#define OK(call) CHECK((call) == IBCOMM_SUCCESS)

/* Results are written as numbers, since those are what must never change. */
#define FAILS(call, result, words) CHECK((call) == (result) && strstr(ibcomm_last_error(), words))
#define REFUSED(call, words)                                                                       \
    do {                                                                                           \
        FAILS(call, 1, words);                                                                     \
        CHECK(ibcomm_last_error_kind() == IBCOMM_KIND_INVALID_ARGUMENT);                           \
    } while (0)

/* One kind of memory. */
struct memory {
    /* A new copy of host memory. */
    void *(*upload)(const void *from, size_t bytes);
    /* Copies it back, and frees it. */
    void (*download)(void *to, void *from, size_t bytes);
};

ibcomm_communicator_t *join(void);
void leave(ibcomm_communicator_t *comm);
/* The sum of all ranks' `value`. */
int sum(ibcomm_communicator_t *comm, int value);
/* A bootstrap's callback, over the communicator that is its context. */
int allgather_over(void *comm, const void *input, void *output, size_t bytes);
/* Every collective and message, blocking and not, in place and not, with parts of about `len`. */
void check_calls(ibcomm_communicator_t *comm, const struct memory *memory, size_t len);

#define SCENARIOS(X)                                                                               \
    X(calls) X(elements) X(requests) X(buffers) X(groups) X(alone) X(null_handles) X(refusals)     \
    X(mismatch) X(threads) X(settings) X(hooks) X(callback) X(bad_callbacks) X(bad_variable)       \
    X(bad_variable_on_one_rank)                                                                    \
    X(aborting) X(timeout) X(shrinking) X(exit_handler) X(no_cuda) X(cuda)
#define DECLARE(name) void test_##name(void);
SCENARIOS(DECLARE)
