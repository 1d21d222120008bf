// Checks, and a view of what the drop-in does: this program defines the PMPI functions that the
// drop-in calls, and hands them on.
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))
enum { MOST_RANKS = 8 };

extern int rank, size;
// How many of this thread's calls have reached the MPI's own collectives.
extern _Thread_local long passed;
// Named in a failure's message.
extern _Thread_local char context[200];
// Makes the MPI call back into the replaced functions while the drop-in starts.
extern bool calls_back;
extern int takes_gpu_buffers;
extern bool has_probed_off_the_main_thread;

_Noreturn void fail(const char *file, int line, const char *what);
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define ROUTED(call, count)         \
  do {                              \
    long before = passed;           \
    CHECK((call) == MPI_SUCCESS);   \
    CHECK(passed == before + count); \
  } while (0)
#define SERVED(call) ROUTED(call, 0)
#define PASSED(call) ROUTED(call, 1)

// Makes and checks an allreduce, and returns whether ibcomm served it. All ranks must agree.
bool is_served(MPI_Comm comm);
MPI_Comm duplicate(void);
int count_entries(const char *folder);

void results(void), arguments(void), mismatch(void), come_after_a_timeout(void);
void lifetimes(void), churn(void), shortage(void);
