/* Arguments that must be refused by name. */
#include "check.h"

void test_null_handles(void) {
    const char *no_comm = "`comm` is NULL", *no_builder = "`builder` is NULL";
    int x = 0;
    void *buffer = &x;
    ibcomm_request_t *request = buffer;
    ibcomm_communicator_t *comm = buffer;

    REFUSED(ibcomm_from_env(NULL), no_comm);
    REFUSED(ibcomm_builder_create(NULL), no_builder);
    REFUSED(ibcomm_builder_set(NULL, "timeout", "1"), no_builder);
    REFUSED(ibcomm_builder_bootstrap(NULL, 0, 1, NULL, NULL), no_builder);
    REFUSED(ibcomm_builder_wait_hook(NULL, NULL, NULL), no_builder);
    REFUSED(ibcomm_builder_build(NULL, &comm), no_builder);
    CHECK(comm == NULL);
    CHECK(ibcomm_rank(NULL) == -1 && strstr(ibcomm_last_error(), no_comm));
    CHECK(ibcomm_size(NULL) == -1 && ibcomm_local_rank(NULL) == -1);
    CHECK(ibcomm_link_to(NULL, 0) == IBCOMM_LINK_NONE && ibcomm_on_cuda(NULL, 0, NULL) == NULL);
    REFUSED(ibcomm_split(NULL, 0, 0, &comm), no_comm);
    REFUSED(ibcomm_duplicate(NULL, &comm), no_comm);
    REFUSED(ibcomm_abort(NULL, "why"), no_comm);
    REFUSED(ibcomm_shrink(NULL, NULL), no_comm);
    REFUSED(ibcomm_close(NULL), no_comm);
    REFUSED(ibcomm_alloc(NULL, 1, &buffer), no_comm);
    REFUSED(ibcomm_allreduce(NULL, &x, &x, 1, IBCOMM_I32, IBCOMM_SUM), no_comm);
    REFUSED(ibcomm_start_barrier(NULL, &request), no_comm);
    CHECK(buffer == NULL && request == NULL);
    REFUSED(ibcomm_test(NULL, &(bool){false}), "`request` is NULL");
    REFUSED(ibcomm_wait(NULL), "`request` is NULL");
    REFUSED(ibcomm_wait(&request), "did not start");

    ibcomm_builder_destroy(NULL);
    OK(ibcomm_destroy(NULL));
    OK(ibcomm_free(NULL));
}

/* It needs two ranks. */
void test_refusals(void) {
    ibcomm_communicator_t *comm = join();
    int rank = ibcomm_rank(comm), a[8] = {0}, b[8] = {0};
    const ibcomm_data_type_t type = IBCOMM_I32;
    const size_t counts[] = {2, 2}, endless[] = {SIZE_MAX, 2};
    ibcomm_request_t *request = (void *)a;

    REFUSED(ibcomm_allreduce(comm, NULL, b, 4, type, IBCOMM_SUM), "input is NULL, but must have 4");
    REFUSED(ibcomm_allgather(comm, a, NULL, 3, type), "output is NULL, but must have 6");
    REFUSED(ibcomm_broadcast(comm, NULL, 1, type, 0), "buffer is NULL");
    REFUSED(ibcomm_gather(comm, a, NULL, 1, type, rank), "output is NULL");
    REFUSED(ibcomm_scatter(comm, NULL, b, 1, type, rank), "input is NULL");
    REFUSED(ibcomm_send(comm, NULL, 1, type, 0, 0), "buffer is NULL");
    REFUSED(ibcomm_recv(comm, NULL, 1, type, 0, 0), "buffer is NULL");
    REFUSED(ibcomm_allgather_uneven(comm, a, b, NULL, type), "`counts` is NULL");
    REFUSED(ibcomm_alltoall_uneven(comm, a, b, NULL, counts, type), "`send_counts` is NULL");
    REFUSED(ibcomm_alltoall_uneven(comm, a, b, counts, NULL, type), "`recv_counts` is NULL");
    REFUSED(ibcomm_start_barrier(comm, NULL), "`request` is NULL");

    REFUSED(ibcomm_allreduce(comm, a, a + 3, 4, type, IBCOMM_SUM), "overlap");
    REFUSED(ibcomm_allreduce(comm, a + 1, a, 4, type, IBCOMM_SUM), "overlap");
    REFUSED(ibcomm_allgather(comm, a + 2, a, 2, type), "overlap");
    REFUSED(ibcomm_reduce_scatter(comm, a, a + 2, 2, type, IBCOMM_SUM), "overlap");
    REFUSED(ibcomm_sendrecv(comm, a, a + 1, 2, 2, type, 0, 0, 0), "overlap");
    REFUSED(ibcomm_start_alltoall(comm, a, a + 1, 1, type, &request), "overlap");
    CHECK(request == NULL);
    REFUSED(ibcomm_sendrecv(comm, a, a, 2, 1, type, 0, 0, 0), "receive into what it sends");
    REFUSED(ibcomm_alltoall_uneven(comm, a, a, counts, counts, type), "in place");
    REFUSED(ibcomm_broadcast(comm, (char *)a + 1, 1, type, 0), "aligned");

    REFUSED(ibcomm_broadcast(comm, a, (size_t)-1, IBCOMM_BYTE, 0), "larger than any memory");
    REFUSED(ibcomm_broadcast(comm, a, SIZE_MAX / 4 + 2, type, 0), "larger than any memory");
    REFUSED(ibcomm_alltoall(comm, a, b, SIZE_MAX / 2 + 2, IBCOMM_BYTE), "larger than any memory");
    REFUSED(ibcomm_allgather_uneven(comm, a, b, endless, IBCOMM_BYTE), "larger than any memory");

    REFUSED(ibcomm_broadcast(comm, a, 1, type, -1), "`root` is -1");
    REFUSED(ibcomm_gather(comm, a, b, 1, type, 2), "no rank 2");
    REFUSED(ibcomm_send(comm, a, 1, type, -1, 0), "`to` is -1");
    REFUSED(ibcomm_recv(comm, a, 1, type, 2, 0), "no rank 2");
    REFUSED(ibcomm_broadcast(comm, a, 1, (ibcomm_data_type_t)0, 0), "`data_type` is 0");
    REFUSED(ibcomm_broadcast(comm, a, 1, (ibcomm_data_type_t)IBCOMM_SUM, 0), "`data_type` is 101");
    REFUSED(ibcomm_allreduce(comm, a, b, 1, type, (ibcomm_op_t)type), "`op` is 4");
    REFUSED(ibcomm_allreduce(comm, a, b, 1, type, IBCOMM_AVG), "avg");
    REFUSED(ibcomm_allreduce(comm, a, b, 1, IBCOMM_BYTE, IBCOMM_SUM), "cannot be reduced");

    /* A message that one rank has refused is no collective, and neighbours do not overlap. */
    if (rank == 0) REFUSED(ibcomm_start_send(comm, a, 1, type, 1, 0, NULL), "`request` is NULL");
    a[3] = 5;
    OK(ibcomm_allreduce(comm, a, a + 4, 4, type, IBCOMM_SUM));
    CHECK(a[7] == 10);
    leave(comm);
}

void test_no_cuda(void) {
    ibcomm_communicator_t *comm = join(), *gpu = ibcomm_on_cuda(comm, 0, NULL);
    ibcomm_request_t *request;
    int x = 1;
    FAILS(ibcomm_allreduce(gpu, &x, &x, 1, IBCOMM_I32, IBCOMM_SUM), 4, "without CUDA");
    FAILS(ibcomm_start_recv(gpu, &x, 1, IBCOMM_I32, 0, 0, &request), 4, "without CUDA");
    CHECK(ibcomm_last_error_kind() == IBCOMM_KIND_UNSUPPORTED);
    CHECK(gpu == ibcomm_on_cuda(comm, 0, NULL) && gpu != ibcomm_on_cuda(comm, 1, NULL));
    REFUSED(ibcomm_destroy(gpu), "destroy the communicator itself");
    CHECK(ibcomm_rank(gpu) == ibcomm_rank(comm) && sum(comm, 1) == ibcomm_size(gpu));
    leave(comm);
}
