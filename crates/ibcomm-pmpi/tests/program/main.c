// An MPI program that runs the scenario that its argument names. drop_in.rs starts it.
#include "spy.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>

static void *work(void *parent) {
  for (int round = 0; round < 3; round++) {
    MPI_Comm comm;
    MPI_Comm_dup(*(MPI_Comm *)parent, &comm);
    for (int call = 0; call < 20; call++) CHECK(is_served(call % 2 ? comm : *(MPI_Comm *)parent));
    MPI_Comm_free(&comm);
  }
  return NULL;
}

static void threads(void) {
  pthread_t workers[3];
  MPI_Comm comms[3] = {duplicate(), duplicate(), duplicate()};
  for (int i = 0; i < 3; i++) pthread_create(&workers[i], NULL, work, &comms[(i + rank) % 3]);
  for (int i = 0; i < 3; i++) pthread_join(workers[i], NULL);
  for (int i = 0; i < 3; i++) CHECK(is_served(comms[i]));
}

static void served(void) {
  for (int call = 0; call < 5; call++) CHECK(is_served(WORLD));
  CHECK(!is_served(MPI_COMM_SELF));
}

static void declined(void) {
  for (int call = 0; call < 2; call++) CHECK(!is_served(WORLD));
}

static void gpu_on_one_rank(void) {
  takes_gpu_buffers = rank == 1;
  getenv("IBCOMM_PMPI_HOST_BUFFERS") ? served() : declined();
}

static void bad_setting_on_one_rank(void) {
  if (rank == 1) setenv("IBCOMM_CHUNKSIZE", "lots", 1);
  declined();
}

// To ibcomm, another network namespace is another host.
static void two_hosts(void) {
  int has_moved = rank != 1 || unshare(CLONE_NEWNET) == 0;
  PMPI_Allreduce(MPI_IN_PLACE, &has_moved, 1, MPI_INT, MPI_MIN, WORLD);
  if (has_moved) declined();
  else puts("no right to make a network namespace");
}

// Rank 1 never comes to a communicator's first call, or to a later one.
static void late_at_first(void) {
  if (rank == 1) pause();
  MPI_Barrier(WORLD);
}

static void late(void) {
  MPI_Barrier(WORLD);
  late_at_first();
}

// A spawned job does not inherit LD_PRELOAD. It runs this scenario too.
static void spawn(void) {
  MPI_Comm bridge, merged;
  MPI_Comm_get_parent(&bridge);
  bool is_child = bridge != MPI_COMM_NULL;
  if (!is_child) {
    served();
    char *arguments[] = {"spawn", NULL};
    MPI_Comm_spawn(program_invocation_name, arguments, 2, MPI_INFO_NULL, 0, WORLD, &bridge, MPI_ERRCODES_IGNORE);
  }
  MPI_Intercomm_merge(bridge, is_child, &merged);
  int ranks = 1;
  CHECK(MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, merged) == MPI_SUCCESS && ranks == 4);
  MPI_Comm_free(&merged);
  MPI_Comm_disconnect(&bridge);
}

// As a tool or a binding may do.
static void finalize_directly(void) { served(); }

int main(int argc, char **argv) {
#define SCENARIO(name) {#name, name}
  struct { const char *name; void (*run)(void); } scenarios[] = {
      SCENARIO(results), SCENARIO(arguments), SCENARIO(mismatch), SCENARIO(lifetimes), SCENARIO(churn),
      SCENARIO(shortage), SCENARIO(threads), SCENARIO(served), SCENARIO(declined), SCENARIO(gpu_on_one_rank),
      SCENARIO(bad_setting_on_one_rank), SCENARIO(two_hosts), SCENARIO(late_at_first), SCENARIO(late),
      SCENARIO(come_after_a_timeout), SCENARIO(spawn), SCENARIO(finalize_directly),
  };
  void (*run)(void) = NULL;
  for (int i = 0; i < LENGTH(scenarios); i++)
    if (argc == 2 && !strcmp(argv[1], scenarios[i].name)) run = scenarios[i].run;
  CHECK(run);
  alarm(300);

  int wanted = run == threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, level;
  MPI_Init_thread(&argc, &argv, wanted, &level);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
  CHECK(level >= wanted && size > 1 && size <= MOST_RANKS);
  int threads_before = count_entries("/proc/self/task");
  run();
  CHECK((run == finalize_directly ? PMPI_Finalize() : MPI_Finalize()) == MPI_SUCCESS);
  while (count_entries("/proc/self/task") > threads_before) usleep(1000);
  printf("rank %d passed\n", rank);
}
