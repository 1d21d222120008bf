/* Ranks that disagree, abort, come late or die. */
#include <pthread.h>
#include <signal.h>

#include "check.h"

/* It needs two ranks. A call that only one of them has refused must not pair with the next. */
void test_mismatch(void) {
    ibcomm_communicator_t *world = join();
    int x = 0;
    for (int way = 0; way < 4; way++) {
        ibcomm_communicator_t *comm;
        OK(ibcomm_duplicate(world, &comm));
        bool is_odd = ibcomm_rank(comm) == 1;
        if (is_odd && way == 1) REFUSED(ibcomm_broadcast(comm, NULL, 1, IBCOMM_I32, 0), "NULL");
        if (is_odd && way == 2) REFUSED(ibcomm_start_barrier(comm, NULL), "NULL");
        if (is_odd && way == 3) REFUSED(ibcomm_duplicate(comm, NULL), "NULL");
        ibcomm_op_t op = is_odd && way == 0 ? IBCOMM_MAX : IBCOMM_SUM;
        FAILS(ibcomm_allreduce(comm, &x, &x, 1, IBCOMM_I32, op), 1, way == 0 ? "max" : "rank 1");
        CHECK(ibcomm_last_error_kind() == IBCOMM_KIND_MISMATCH);
        /* The communicator's own error comes before that of any argument. */
        CHECK(ibcomm_broadcast(comm, NULL, 1, IBCOMM_I32, 0) == 1);
        CHECK(ibcomm_last_error_kind() == IBCOMM_KIND_MISMATCH);
        OK(ibcomm_barrier(world));
        FAILS(ibcomm_close(comm), 1, "rank 1");
        OK(ibcomm_destroy(comm));
    }
    leave(world);
}

static void *watchdog(void *comm) {
    OK(ibcomm_abort(comm, "the loss is 100% NaN"));
    return NULL;
}

/* It needs three ranks, which all wait for a message that nobody sends. */
void test_aborting(void) {
    ibcomm_communicator_t *comm = join(), *other;
    OK(ibcomm_duplicate(comm, &other));
    int rank = ibcomm_rank(comm), x, y, old_ranks[3];
    ibcomm_request_t *request;
    OK(ibcomm_start_recv(comm, &y, 1, IBCOMM_I32, (rank + 1) % 3, 1, &request));
    OK(ibcomm_barrier(other));
    pthread_t thread;
    if (rank == 1) CHECK(pthread_create(&thread, NULL, watchdog, comm) == 0);
    FAILS(ibcomm_recv(comm, &x, 1, IBCOMM_I32, (rank + 1) % 3, 0), 6, "the loss is 100% NaN");
    CHECK(ibcomm_last_error_kind() == IBCOMM_KIND_ABORTED && ibcomm_last_error_rank() == 1);
    FAILS(ibcomm_wait(&request), 6, "the loss is 100% NaN");
    CHECK(request == NULL);
    if (rank == 1) CHECK(pthread_join(thread, NULL) == 0);

    OK(ibcomm_shrink(comm, old_ranks));
    CHECK(old_ranks[rank] == rank && sum(comm, 1) == 3);
    OK(ibcomm_barrier(other));
    /* The same pointer now aborts the new communicator. */
    if (rank == 2) OK(ibcomm_abort(comm, NULL));
    FAILS(ibcomm_barrier(comm), 6, "rank 2");
    OK(ibcomm_destroy(comm));
    leave(other);
}

/* It needs two ranks. The second is alive, and waits on another communicator. */
void test_timeout(void) {
    ibcomm_communicator_t *patient = join(), *comm;
    ibcomm_builder_t *builder;
    OK(ibcomm_builder_create(&builder));
    OK(ibcomm_builder_bootstrap(builder, ibcomm_rank(patient), 2, allgather_over, patient));
    if (ibcomm_rank(patient) == 0) OK(ibcomm_builder_set(builder, "timeout", "2s"));
    OK(ibcomm_builder_build(builder, &comm));
    ibcomm_builder_destroy(builder);
    if (ibcomm_rank(comm) == 0) {
        FAILS(ibcomm_barrier(comm), 6, "IBCOMM_TIMEOUT");
        CHECK(ibcomm_last_error_kind() == IBCOMM_KIND_TIMEOUT && ibcomm_last_error_rank() == 1);
    }
    leave(patient);
    OK(ibcomm_destroy(comm));
}

/* It needs three ranks, of which rank 1 is killed. Unlike Rust's, a C program dies of SIGPIPE. */
void test_shrinking(void) {
    enum { LEN = 1 << 20 };
    ibcomm_communicator_t *comm = join(), *other;
    OK(ibcomm_duplicate(comm, &other));
    int rank = ibcomm_rank(comm), old_ranks[3] = {-1, -1, -1};
    void *data;
    OK(ibcomm_alloc(comm, LEN * sizeof(int), &data));
    ibcomm_result_t result;
    for (int step = 0; !(result = ibcomm_allreduce(comm, data, data, LEN, IBCOMM_I32, IBCOMM_SUM));)
        if (rank == 1 && ++step == 2) raise(SIGKILL);
    FAILS(result, 6, "rank 1");
    CHECK(ibcomm_last_error_kind() == IBCOMM_KIND_PEER_FAILED && ibcomm_last_error_rank() == 1);

    OK(ibcomm_shrink(comm, old_ranks));
    CHECK(old_ranks[0] == 0 && old_ranks[1] == 2 && old_ranks[2] == -1);
    CHECK(ibcomm_size(comm) == 2 && ibcomm_rank(comm) == rank / 2);
    OK(ibcomm_shrink(other, NULL));
    *(int *)data = rank + 1;
    OK(ibcomm_allreduce(comm, data, data, LEN, IBCOMM_I32, IBCOMM_SUM));
    CHECK(*(int *)data == 4 && sum(other, 1) == 2);
    OK(ibcomm_free(data));
    leave(comm);
    leave(other);
}
