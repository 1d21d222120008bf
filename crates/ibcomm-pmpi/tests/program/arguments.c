// What stays with the MPI, and how errors are reported.
#include <complex.h>

#include "spy.h"

static void add_ints(void *in, void *out, int *count, MPI_Datatype *type) {
  int bytes;
  MPI_Type_size(*type, &bytes);
  for (int i = 0; i < *count * bytes / (int)sizeof(int); i++) ((int *)out)[i] += ((int *)in)[i];
}

static void what_ibcomm_lacks(void) {
  int in[2] = {rank + 1, rank}, out[2], total = size * (size + 1) / 2;
  MPI_Op op;
  MPI_Datatype pair;
  MPI_Op_create(add_ints, 1, &op);
  MPI_Type_contiguous(2, MPI_INT, &pair);
  MPI_Type_commit(&pair);
  PASSED(MPI_Allreduce(in, out, 1, MPI_INT, op, WORLD));
  CHECK(out[0] == total);
  PASSED(MPI_Allreduce(in, out, 1, pair, op, WORLD));
  CHECK(out[1] == total - size);
  PASSED(MPI_Allreduce(in, out, 2, MPI_INT, MPI_LAND, WORLD));
  CHECK(out[0] == 1 && out[1] == 0);
  PASSED(MPI_Allreduce(in, out, 1, MPI_2INT, MPI_MAXLOC, WORLD));
  CHECK(out[0] == size && out[1] == size - 1);
  long double wide = 1;
  PASSED(MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD));
  CHECK(wide == size);
  double complex turn = rank < 2 ? I : 1;
  PASSED(MPI_Allreduce(MPI_IN_PLACE, &turn, 1, MPI_C_DOUBLE_COMPLEX, MPI_PROD, WORLD));
  CHECK(turn == -1);

  int zeros[MOST_RANKS] = {0};
  PASSED(MPI_Allreduce(in, out, 0, rank ? MPI_INT : MPI_LONG_DOUBLE, MPI_SUM, WORLD));
  PASSED(MPI_Reduce_scatter(in, out, zeros, MPI_INT, MPI_SUM, WORLD));
  CHECK(!is_served(MPI_COMM_SELF));

  MPI_Comm side, bridge, merged;
  MPI_Comm_split(WORLD, rank == 0, 0, &side);
  MPI_Intercomm_create(side, 0, WORLD, rank == 0, 0, &bridge);
  PASSED(MPI_Allreduce(in, out, 1, MPI_INT, MPI_SUM, bridge));
  CHECK(out[0] == (rank == 0 ? total - 1 : 1));
  PASSED(MPI_Barrier(bridge));
  MPI_Intercomm_merge(bridge, rank == 0, &merged);
  CHECK(is_served(merged));
}

static int raised, last_code;

static void note(MPI_Comm *comm, int *code, ...) {
  (void)comm;
  raised++, last_code = *code;
}

static MPI_Comm noting_errors(MPI_Comm comm) {
  MPI_Errhandler handler;
  MPI_Comm_create_errhandler(note, &handler);
  MPI_Comm_set_errhandler(comm, handler);
  return comm;
}

static int class_of(int code) {
  int class;
  MPI_Error_class(code, &class);
  return class;
}

// The MPI refuses the call itself, with the class that it would have given anyway.
#define REFUSED(call)                                                   \
  do {                                                                  \
    int errors = raised, result = class_of(P##call);                    \
    int class = class_of(last_code);                                    \
    long before = passed;                                               \
    CHECK(class_of(call) == result && class_of(last_code) == class);    \
    CHECK(passed == before + 1 && raised == errors + 2);                \
  } while (0)

static void what_is_wrong(void) {
  int in[MOST_RANKS] = {0}, out[MOST_RANKS], negative[MOST_RANKS] = {1, -1};
  noting_errors(WORLD), noting_errors(MPI_COMM_SELF);
  REFUSED(MPI_Reduce(in, out, 1, MPI_INT, MPI_SUM, size, WORLD));
  REFUSED(MPI_Reduce(in, out, 1, MPI_INT, MPI_SUM, -7, WORLD));
  REFUSED(MPI_Allreduce(in, out, 1, MPI_FLOAT, MPI_BAND, WORLD));
  REFUSED(MPI_Allreduce(in, out, 1, MPI_INT, MPI_OP_NULL, WORLD));
  REFUSED(MPI_Allreduce(in, MPI_IN_PLACE, 1, MPI_INT, MPI_SUM, WORLD));
  REFUSED(MPI_Barrier(MPI_COMM_NULL));
#if defined(OPEN_MPI) || defined(I_MPI_VERSION)
  // MPICH 5 does not check these, and crashes.
  REFUSED(MPI_Allreduce(in, out, 1, MPI_DATATYPE_NULL, MPI_SUM, WORLD));
  REFUSED(MPI_Allreduce(in, out, -1, MPI_INT, MPI_SUM, WORLD));
#endif
  REFUSED(MPI_Reduce_scatter(in, out, negative, MPI_INT, MPI_SUM, WORLD));
#ifdef OPEN_MPI
  REFUSED(MPI_Reduce_scatter(in, out, NULL, MPI_INT, MPI_SUM, WORLD));
  if (rank != 0) REFUSED(MPI_Reduce(MPI_IN_PLACE, out, 1, MPI_INT, MPI_SUM, 0, WORLD));
#else
  // Open MPI does not check these, and crashes.
  if (rank != 0) REFUSED(MPI_Allreduce(NULL, out, 1, MPI_INT, MPI_SUM, WORLD));
  if (rank == 0) REFUSED(MPI_Allreduce(in, NULL, 1, MPI_INT, MPI_SUM, WORLD));
#endif
  CHECK(is_served(WORLD));
}

static void check_raised(int code, int errors, const char *word) {
  char text[MPI_MAX_ERROR_STRING];
  int length;
  CHECK(code != MPI_SUCCESS && raised == errors + 1 && last_code == code);
  MPI_Error_string(code, text, &length);
  snprintf(context, sizeof context, "(%.190s)", text);
  CHECK(class_of(code) == MPI_ERR_OTHER && strstr(text, "ibcomm: ") && strstr(text, word));
}

static void ranks_that_disagree(void) {
  MPI_Comm comm = noting_errors(duplicate());
  int in[2] = {0}, out[2], errors = raised;
  check_raised(MPI_Allreduce(in, out, 1 + (rank == 1), MPI_INT, MPI_SUM, comm), errors, "rank 1");
  check_raised(MPI_Barrier(comm), errors + 1, "rank 1");
  PASSED(MPI_Allreduce(in, out, 1, MPI_INT, MPI_LOR, comm));
  MPI_Comm_free(&comm);
  CHECK(is_served(WORLD));
}

void arguments(void) {
  what_ibcomm_lacks();
  what_is_wrong();
  ranks_that_disagree();
}

// Rank 1 comes to the first call only once rank 0 has given it up. An abandoned collective leaves
// MPI in no state to be finalised, so the ranks just exit.
void come_after_a_timeout(void) {
  MPI_Comm comm = noting_errors(duplicate());
  if (rank == 1) MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
  check_raised(MPI_Barrier(comm), 0, "IBCOMM_TIMEOUT");
  if (rank == 0) MPI_Send(NULL, 0, MPI_BYTE, 1, 0, WORLD);
  PMPI_Barrier(WORLD);
  puts("both ranks timed out");
  fflush(stdout);
  exit(1);
}

// With the default error handler, which ends the job.
void mismatch(void) {
  int value = 0;
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, rank ? MPI_SUM : MPI_MAX, WORLD);
}
