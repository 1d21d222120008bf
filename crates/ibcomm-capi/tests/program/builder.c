/* Settings, hooks and the caller's own bootstrap. */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

int allgather_over(void *comm, const void *input, void *output, size_t bytes) {
    return (int)ibcomm_allgather(comm, input, output, bytes, IBCOMM_BYTE);
}

/* It needs two ranks. */
void test_settings(void) {
    ibcomm_communicator_t *world = join(), *comm;
    int rank = ibcomm_rank(world);
    ibcomm_builder_t *builder;
    OK(ibcomm_builder_create(&builder));
    REFUSED(ibcomm_builder_set(builder, "speed", "1"), "speed=\"1\": there is no such setting");
    REFUSED(ibcomm_builder_set(builder, "timeout", "soon"), "timeout=\"soon\"");
    REFUSED(ibcomm_builder_set(builder, "hca", "\xff"), "`value` is not UTF-8");
    REFUSED(ibcomm_builder_set(builder, NULL, "1"), "`name` is NULL");
    REFUSED(ibcomm_builder_set(builder, "timeout", NULL), "`value` is NULL");
    REFUSED(ibcomm_builder_wait_hook(builder, NULL, NULL), "`hook` is NULL");
    REFUSED(ibcomm_builder_bootstrap(builder, 0, 1, NULL, NULL), "`allgather` is NULL");
    REFUSED(ibcomm_builder_bootstrap(builder, 2, 2, allgather_over, NULL), "no rank 2");
    REFUSED(ibcomm_builder_bootstrap(builder, -1, 2, allgather_over, NULL), "`rank` is -1");
    REFUSED(ibcomm_builder_build(builder, NULL), "`comm` is NULL");

    OK(ibcomm_builder_bootstrap(builder, rank, 2, allgather_over, world));
    OK(ibcomm_builder_set(builder, "Transport", " TCP "));
    OK(ibcomm_builder_set(builder, "chunk_size", rank == 0 ? "4 KiB" : "8k"));
    FAILS(ibcomm_builder_build(builder, &comm), 1, "IBCOMM_CHUNKSIZE");
    CHECK(comm == NULL && ibcomm_last_error_kind() == IBCOMM_KIND_MISMATCH);
    OK(ibcomm_builder_set(builder, "chunk_size", ""));
    OK(ibcomm_builder_build(builder, &comm));
    ibcomm_builder_destroy(builder);
    CHECK(ibcomm_link_to(comm, 1 - rank) == IBCOMM_LINK_TCP && sum(comm, 1) == 2);
    leave(comm);
    leave(world);
}

/* It needs a variable that cannot be read. */
void test_bad_variable(void) {
    ibcomm_communicator_t *comm;
    REFUSED(ibcomm_from_env(&comm), "=\"nonsense\"");
}

/* It needs two ranks. */
void test_bad_variable_on_one_rank(void) {
    ibcomm_communicator_t *world = join(), *comm;
    ibcomm_builder_t *builder;
    OK(ibcomm_builder_create(&builder));
    OK(ibcomm_builder_bootstrap(builder, ibcomm_rank(world), 2, allgather_over, world));
    if (ibcomm_rank(world) == 1) CHECK(setenv("IBCOMM_LOG", "nonsense", 1) == 0);
    CHECK(ibcomm_builder_build(builder, &comm) != 0 && strstr(ibcomm_last_error(), "IBCOMM_LOG"));
    ibcomm_builder_destroy(builder);
    leave(world);
}

static ibcomm_request_t *pending;

static void give_up(void *context) {
    ibcomm_communicator_t *comm = *(ibcomm_communicator_t **)context;
    if (comm == NULL) return;
    REFUSED(ibcomm_barrier(comm), "in another call");
    REFUSED(ibcomm_destroy(comm), "in another call");
    REFUSED(ibcomm_wait(&pending), "in another call");
    CHECK(ibcomm_size(comm) == 2);
    OK(ibcomm_abort(comm, "the hook gave up"));
}

/* It needs two ranks. The second waits on another communicator throughout. */
void test_hooks(void) {
    ibcomm_communicator_t *world = join(), *comm, *watched = NULL;
    ibcomm_builder_t *builder;
    OK(ibcomm_builder_create(&builder));
    OK(ibcomm_builder_bootstrap(builder, ibcomm_rank(world), 2, allgather_over, world));
    OK(ibcomm_builder_wait_hook(builder, give_up, &watched));
    OK(ibcomm_builder_build(builder, &comm));
    ibcomm_builder_destroy(builder);
    OK(ibcomm_barrier(world));
    if (ibcomm_rank(comm) == 0) {
        ibcomm_request_t *first;
        OK(ibcomm_start_barrier(comm, &first));
        OK(ibcomm_start_barrier(comm, &pending));
        watched = comm;
        FAILS(ibcomm_wait(&first), 6, "the hook gave up");
        FAILS(ibcomm_wait(&pending), 6, "the hook gave up");
        /* An abort ends a shrink too, which leaves a communicator that goes on saying so. */
        FAILS(ibcomm_shrink(comm, NULL), 6, "the hook gave up");
        FAILS(ibcomm_barrier(comm), 6, "the hook gave up");
        FAILS(ibcomm_close(comm), 6, "the hook gave up");
        OK(ibcomm_close(comm));
        watched = NULL;
    }
    leave(world);
    OK(ibcomm_destroy(comm));
}

enum { RANKS = 3, PART_ROOM = 1 << 16 };

static struct {
    pthread_barrier_t barrier;
    char parts[RANKS * PART_ROOM];
} *board;

static int allgather_on_board(void *rank, const void *input, void *output, size_t bytes) {
    CHECK(bytes <= PART_ROOM);
    memcpy(board->parts + (size_t)*(int *)rank * bytes, input, bytes);
    pthread_barrier_wait(&board->barrier);
    memcpy(output, board->parts, RANKS * bytes);
    pthread_barrier_wait(&board->barrier);
    return 0;
}

/* One process forks the other ranks, which have no launcher and no variable to go by. */
void test_callback(void) {
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    CHECK(board != MAP_FAILED && pthread_barrierattr_init(&shared) == 0);
    CHECK(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED) == 0);
    CHECK(pthread_barrier_init(&board->barrier, &shared, RANKS) == 0);
    int rank = RANKS - 1;
    while (rank > 0 && fork() != 0) rank--;
    alarm(LONGEST_SCENARIO);

    ibcomm_builder_t *builder;
    ibcomm_communicator_t *comm;
    OK(ibcomm_builder_create(&builder));
    OK(ibcomm_builder_bootstrap(builder, rank, RANKS, allgather_on_board, &rank));
    /* One rank's reason is a record of another length, and reaches the others. */
    OK(ibcomm_builder_set(builder, "service_level", rank == 1 ? "16" : "0"));
    CHECK(ibcomm_builder_build(builder, &comm) != 0 && strstr(ibcomm_last_error(), "0 to 15"));
    OK(ibcomm_builder_set(builder, "service_level", "0"));
    OK(ibcomm_builder_build(builder, &comm));
    ibcomm_builder_destroy(builder);
    CHECK(ibcomm_rank(comm) == rank && ibcomm_size(comm) == RANKS && sum(comm, 1 << rank) == 7);
    leave(comm);
    for (int status; wait(&status) > 0;) CHECK(status == 0);
}

static int allgather_badly(void *status, const void *input, void *output, size_t bytes) {
    if (status == NULL) memcpy(output, input, bytes);
    return status == NULL ? 0 : *(int *)status;
}

void test_bad_callbacks(void) {
    ibcomm_builder_t *builder;
    ibcomm_communicator_t *comm;
    OK(ibcomm_builder_create(&builder));
    OK(ibcomm_builder_bootstrap(builder, 0, 2, allgather_badly, &(int){-17}));
    FAILS(ibcomm_builder_build(builder, &comm), 2, "allgather returned -17");
    CHECK(ibcomm_last_error_kind() == IBCOMM_KIND_TRANSPORT);
    OK(ibcomm_builder_bootstrap(builder, 0, 2, allgather_badly, &(int){0}));
    FAILS(ibcomm_builder_build(builder, &comm), 2, "this rank's bytes in part 0");
    OK(ibcomm_builder_bootstrap(builder, 0, 2, allgather_badly, NULL));
    FAILS(ibcomm_builder_build(builder, &comm), 2, "rank 1's bytes in part 1");
    ibcomm_builder_destroy(builder);
}
