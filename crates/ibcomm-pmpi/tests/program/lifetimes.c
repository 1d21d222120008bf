// ibcomm's communicators come and go with MPI's, within bounds. The limit is four at a time.
#include <fcntl.h>
#include <sys/resource.h>

#include "spy.h"

static int threads(void) { return count_entries("/proc/self/task"); }
static int descriptors(void) { return count_entries("/proc/self/fd"); }

// Closing goes on in the background.
static void await_closings(int most_threads) {
  while (threads() > most_threads) usleep(1000);
  PMPI_Barrier(WORLD);
}

static int copies;

static int count_copy(MPI_Comm comm, int key, void *state, void *in, void *out, int *is_copied) {
  (void)comm, (void)key, (void)state, (void)in, (void)out;
  *is_copied = 0, copies++;
  return MPI_SUCCESS;
}

static int clean_up(MPI_Comm comm, int key, void *value, void *state) {
  (void)comm, (void)key, (void)value, (void)state;
  CHECK(!is_served(WORLD));
  return MPI_SUCCESS;
}

static int say_farewell(MPI_Comm comm, int key, void *value, void *state) {
  (void)comm, (void)key, (void)value, (void)state;
  return MPI_Ssend(NULL, 0, MPI_BYTE, 1, 0, WORLD);
}

static int reduce_once_more(MPI_Comm comm, int key, void *value, void *state) {
  (void)key, (void)value, (void)state;
  CHECK(!is_served(comm));
  return MPI_SUCCESS;
}

static MPI_Comm outer, inner;

static int free_inner(MPI_Comm comm, int key, void *value, void *state) {
  (void)comm, (void)key, (void)value, (void)state;
  return MPI_Comm_free(&inner);
}

static int reduce_on_outer(MPI_Comm comm, int key, void *value, void *state) {
  (void)comm;
  return reduce_once_more(outer, key, value, state);
}

static void attach(MPI_Comm comm, MPI_Comm_copy_attr_function *on_copy, MPI_Comm_delete_attr_function *on_delete) {
  int key;
  MPI_Comm_create_keyval(on_copy, on_delete, &key, NULL);
  MPI_Comm_set_attr(comm, key, NULL);
}

void lifetimes(void) {
  // MPI_Finalize runs callbacks in the reverse order of these, which differs between the ranks.
  if (rank == 0) attach(MPI_COMM_SELF, MPI_COMM_NULL_COPY_FN, clean_up);
  attach(WORLD, count_copy, MPI_COMM_NULL_DELETE_FN);
  CHECK(is_served(WORLD) && copies == 0);
  if (rank != 0) attach(MPI_COMM_SELF, MPI_COMM_NULL_COPY_FN, clean_up);
  int idle_threads = threads(), idle_descriptors = descriptors();

  // Freeing waits for nobody: rank 0 is past it while its communicator is still closing.
  MPI_Comm comms[4] = {duplicate()};
  CHECK(is_served(comms[0]));
  if (rank == 0) MPI_Comm_free(&comms[0]);
  CHECK(threads() > idle_threads);
  usleep(20000);
  CHECK(is_served(WORLD));
  if (rank != 0) MPI_Comm_free(&comms[0]);
  await_closings(idle_threads);

  // A call from a callback leaves nothing for the next communicator that gets the same handle.
  attach(comms[0] = duplicate(), MPI_COMM_NULL_COPY_FN, reduce_once_more);
  MPI_Comm_free(&comms[0]);
  MPI_Comm_split(WORLD, rank, 0, &comms[0]);
  CHECK(!is_served(comms[0]));
  MPI_Comm_free(&comms[0]);

  attach(outer = comms[0] = duplicate(), MPI_COMM_NULL_COPY_FN, free_inner);
  attach(inner = duplicate(), MPI_COMM_NULL_COPY_FN, reduce_on_outer);
  MPI_Comm_free(&comms[0]);

  for (int i = 0; i < 4; i++) CHECK(is_served(comms[i] = duplicate()) == (i < 3));
  for (int i = 0; i < 4; i++) MPI_Comm_free(&comms[(i + rank) % 4]);
  await_closings(idle_threads);
  CHECK(descriptors() <= idle_descriptors + size);

  // Only the first two ranks reach their limit.
  MPI_Comm_split(WORLD, rank < 2, 0, &comms[0]);
  for (int i = 1; i < 3; i++) MPI_Comm_dup(comms[0], &comms[i]);
  for (int i = 0; i < 3 && rank < 2; i++) CHECK(is_served(comms[i]));
  CHECK(!is_served(duplicate()));
  // The others are left to MPI_Finalize.
  if (rank == 0) MPI_Comm_free(&comms[1]);
  // Rank 1 gets to MPI_Finalize only once rank 0's has run a callback.
  if (rank == 0) attach(MPI_COMM_SELF, MPI_COMM_NULL_COPY_FN, say_farewell);
  if (rank == 1) MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
  CHECK(!has_probed_off_the_main_thread);
}

void churn(void) {
  CHECK(is_served(WORLD));
  int idle_threads = threads(), served = 0;
  for (int i = 0; i < 2000; i++) {
    MPI_Comm comm = duplicate();
    served += is_served(comm);
    MPI_Comm_free(&comm);
    CHECK(threads() <= idle_threads + 3 * 4);
    // At first a new one may have to wait for a close that is under way.
    CHECK(served == i + 1 || served >= 64);
    if (i >= 16 && served < 64) await_closings(idle_threads);
  }
  CHECK(served == 64);
  MPI_Comm busy = duplicate();
  for (int call = 0; call < 110; call++) CHECK(is_served(busy) == (call >= 100));
}

// However few descriptors one rank has left, every call succeeds, on ibcomm or on the MPI.
void shortage(void) {
  CHECK(is_served(WORLD));
  struct rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = 256;
  if (rank == 1) setrlimit(RLIMIT_NOFILE, &limit);
  int taken[256], count = 0, idle_threads = threads();
  while (rank == 1 && (taken[count] = open("/dev/null", O_RDONLY)) >= 0) count++;
  MPI_Comm comm;
  for (int spare = 0; !is_served(comm = duplicate()); spare++) {
    CHECK(spare < 100);
    MPI_Comm_free(&comm);
    if (rank == 1) close(taken[--count]);
  }
  enum { COUNT = 1 << 19 };
  float *data = calloc(COUNT * size, sizeof *data);
  SERVED(MPI_Allreduce(MPI_IN_PLACE, data, COUNT, MPI_FLOAT, MPI_SUM, comm));
  SERVED(MPI_Reduce_scatter_block(MPI_IN_PLACE, data, COUNT, MPI_FLOAT, MPI_SUM, comm));
  MPI_Comm_free(&comm);
  while (count > 0) close(taken[--count]);
  await_closings(idle_threads);
}
