/* The lives of communicators, requests and buffers. */
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include "check.h"

void test_alone(void) {
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", IBCOMM_VERSION_MAJOR, IBCOMM_VERSION_MINOR,
             IBCOMM_VERSION_PATCH);
    CHECK(strcmp(ibcomm_version(), version) == 0);

    ibcomm_communicator_t *comm = join();
    CHECK(ibcomm_rank(comm) == 0 && ibcomm_size(comm) == 1 && ibcomm_local_rank(comm) == 0);
    CHECK(sum(comm, 7) == 7);
    OK(ibcomm_close(comm));
    CHECK(*ibcomm_last_error() == 0 && ibcomm_last_error_rank() == -1);
    CHECK(ibcomm_last_error_kind() == IBCOMM_KIND_NONE);
    REFUSED(ibcomm_barrier(comm), "closed");
    REFUSED(ibcomm_shrink(comm, NULL), "closed");
    OK(ibcomm_abort(comm, NULL));
    CHECK(ibcomm_size(comm) == 1);
    leave(comm);
}

static void *wait_for(void *request) {
    OK(ibcomm_wait(request));
    return NULL;
}

/* It needs two ranks. */
void test_requests(void) {
    ibcomm_communicator_t *comm = join();
    int peer = 1 - ibcomm_rank(comm), first = 0, second = 0;
    ibcomm_request_t *early, *late;
    bool has_ended = true;
    OK(ibcomm_start_recv(comm, &first, 1, IBCOMM_I32, peer, 1, &early));
    OK(ibcomm_start_recv(comm, &second, 1, IBCOMM_I32, peer, UINT32_MAX, &late));
    OK(ibcomm_test(late, &has_ended));
    CHECK(!has_ended);
    REFUSED(ibcomm_test(late, NULL), "`has_ended` is NULL");
    OK(ibcomm_barrier(comm));

    OK(ibcomm_send(comm, &(int){22}, 1, IBCOMM_I32, peer, UINT32_MAX));
    while (!has_ended) {
        OK(ibcomm_test(late, &has_ended));
        sched_yield();
    }
    CHECK(second == 22);
    OK(ibcomm_wait(&late));
    CHECK(late == NULL);
    REFUSED(ibcomm_wait(&late), "has been waited for");

    pthread_t waiter;
    CHECK(pthread_create(&waiter, NULL, wait_for, &early) == 0);
    OK(ibcomm_barrier(comm));
    OK(ibcomm_send(comm, &(int){11}, 1, IBCOMM_I32, peer, 1));
    CHECK(pthread_join(waiter, NULL) == 0 && first == 11);

    OK(ibcomm_start_allreduce(comm, &first, &first, 1, IBCOMM_I32, IBCOMM_SUM, &late));
    leave(comm);
    OK(ibcomm_wait(&late));
    CHECK(first == 22);
}

void test_buffers(void) {
    enum { LEN = 100000 };
    ibcomm_communicator_t *comm = join();
    void *buffer, *empty, *other_empty, *too_large = comm;
    OK(ibcomm_alloc(comm, LEN * sizeof(float), &buffer));
    CHECK((uintptr_t)buffer % (uintptr_t)sysconf(_SC_PAGESIZE) == 0);
    float *data = buffer;
    for (int i = 0; i < LEN; i++) CHECK(data[i]++ == 0);
    OK(ibcomm_allreduce(comm, data + 1, data + 1, LEN - 1, IBCOMM_F32, IBCOMM_SUM));

    OK(ibcomm_alloc(comm, 0, &empty));
    OK(ibcomm_alloc(comm, 0, &other_empty));
    OK(ibcomm_free(empty));
    OK(ibcomm_free(other_empty));
    REFUSED(ibcomm_alloc(comm, SIZE_MAX, &too_large), "pool");
    CHECK(too_large == NULL);
    REFUSED(ibcomm_alloc(comm, 1, NULL), "`buffer` is NULL");

    float size = (float)ibcomm_size(comm);
    leave(comm);
    for (int i = 0; i < LEN; i++) CHECK(data[i] == (i == 0 ? 1 : size));
    REFUSED(ibcomm_free(data + 1), "not from ibcomm_alloc");
    OK(ibcomm_free(buffer));
    REFUSED(ibcomm_free(buffer), "freed");
}

/* It needs three ranks. */
void test_groups(void) {
    ibcomm_communicator_t *comm = join(), *half, *copy = comm;
    int rank = ibcomm_rank(comm);
    CHECK(ibcomm_local_rank(comm) == rank);
    CHECK(ibcomm_link_to(comm, (rank + 1) % 3) == IBCOMM_LINK_SHM);
    CHECK(ibcomm_link_to(comm, rank) == IBCOMM_LINK_NONE);
    CHECK(ibcomm_link_to(comm, 3) == IBCOMM_LINK_NONE);

    REFUSED(ibcomm_split(comm, -1, 0, &copy), "`color` is -1");
    CHECK(copy == NULL);
    REFUSED(ibcomm_split(comm, 0, -2, &copy), "`key` is -2");
    REFUSED(ibcomm_duplicate(comm, NULL), "`new_comm` is NULL");
    OK(ibcomm_split(comm, rank % 2, 10 - rank, &half));
    OK(ibcomm_duplicate(comm, &copy));
    leave(comm);

    CHECK(ibcomm_size(half) == (rank == 1 ? 1 : 2) && ibcomm_rank(half) == (rank == 0));
    CHECK(sum(half, rank) == (rank == 1 ? 1 : 2));
    CHECK(ibcomm_rank(copy) == rank && sum(copy, rank) == 3);
    OK(ibcomm_destroy(half));
    leave(copy);
}

static void *fail_otherwise(void *unused) {
    CHECK(*ibcomm_last_error() == 0);
    REFUSED(ibcomm_wait(NULL), "`request` is NULL");
    return unused;
}

void test_threads(void) {
    REFUSED(ibcomm_barrier(NULL), "`comm` is NULL");
    const char *text = ibcomm_last_error();
    pthread_t other;
    CHECK(pthread_create(&other, NULL, fail_otherwise, NULL) == 0);
    CHECK(pthread_join(other, NULL) == 0);
    leave(join());
    CHECK(ibcomm_last_error() == text && strcmp(text, "`comm` is NULL") == 0);
}

static ibcomm_communicator_t *global;

static void at_exit(void) {
    bool is_well = ibcomm_barrier(NULL) == 1 && ibcomm_last_error() != NULL &&
                   ibcomm_barrier(global) == 0 && ibcomm_close(global) == 0 &&
                   ibcomm_destroy(global) == 0;
    if (!is_well) _exit(EXIT_FAILURE);
}

/* As a static C++ object's destructor would, after the thread's own variables have ended. */
void test_exit_handler(void) {
    CHECK(atexit(at_exit) == 0);
    global = join();
    REFUSED(ibcomm_barrier(NULL), "`comm` is NULL");
}
