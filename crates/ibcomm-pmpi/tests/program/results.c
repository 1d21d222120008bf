// Served calls give what the MPI's own give.
#include "spy.h"

#include <fenv.h>
#include <stdint.h>

enum kind { SIGNED, UNSIGNED, BYTES, REAL, COMPLEX };
enum collective { ALLREDUCE, REDUCE, BLOCKS, PARTS, COLLECTIVES };
enum placement { APART, IN_PLACE, MISALIGNED, MISALIGNED_IN_PLACE, ALIASED, PLACEMENTS };
typedef struct { MPI_Datatype handle; enum kind kind; const char *name; } Type;
#define TYPE(name, kind) {name, kind, #name}

static const Type types[] = {
    TYPE(MPI_FLOAT, REAL), TYPE(MPI_C_DOUBLE_COMPLEX, COMPLEX), TYPE(MPI_DOUBLE, REAL),
    TYPE(MPI_SIGNED_CHAR, SIGNED), TYPE(MPI_SHORT, SIGNED), TYPE(MPI_INT, SIGNED), TYPE(MPI_LONG, SIGNED),
    TYPE(MPI_LONG_LONG, SIGNED), TYPE(MPI_INT8_T, SIGNED), TYPE(MPI_INT16_T, SIGNED), TYPE(MPI_INT32_T, SIGNED),
    TYPE(MPI_INT64_T, SIGNED), TYPE(MPI_AINT, SIGNED), TYPE(MPI_OFFSET, SIGNED), TYPE(MPI_COUNT, SIGNED),
    TYPE(MPI_UNSIGNED_CHAR, UNSIGNED), TYPE(MPI_UNSIGNED_SHORT, UNSIGNED), TYPE(MPI_UNSIGNED, UNSIGNED),
    TYPE(MPI_UNSIGNED_LONG, UNSIGNED), TYPE(MPI_UNSIGNED_LONG_LONG, UNSIGNED), TYPE(MPI_UINT8_T, UNSIGNED),
    TYPE(MPI_UINT16_T, UNSIGNED), TYPE(MPI_UINT32_T, UNSIGNED), TYPE(MPI_UINT64_T, UNSIGNED), TYPE(MPI_BYTE, BYTES),
    TYPE(MPI_INTEGER, SIGNED), TYPE(MPI_INTEGER1, SIGNED), TYPE(MPI_INTEGER2, SIGNED), TYPE(MPI_INTEGER4, SIGNED),
    TYPE(MPI_INTEGER8, SIGNED), TYPE(MPI_REAL, REAL), TYPE(MPI_DOUBLE_PRECISION, REAL), TYPE(MPI_REAL4, REAL),
    TYPE(MPI_REAL8, REAL), TYPE(MPI_C_FLOAT_COMPLEX, COMPLEX), TYPE(MPI_CXX_FLOAT_COMPLEX, COMPLEX),
    TYPE(MPI_CXX_DOUBLE_COMPLEX, COMPLEX), TYPE(MPI_COMPLEX, COMPLEX), TYPE(MPI_DOUBLE_COMPLEX, COMPLEX),
    TYPE(MPI_COMPLEX8, COMPLEX), TYPE(MPI_COMPLEX16, COMPLEX),
};

static int bytes_of(Type type) {
  int bytes;
  MPI_Type_size(type.handle, &bytes);
  return bytes;
}

// Small whole numbers, so that no result depends on the order or on how an overflow is treated.
static void fill(char *to, Type type, int count) {
  int scalars = type.kind == COMPLEX ? 2 : 1, bytes = bytes_of(type) / scalars;
  for (int i = 0; i < count * scalars; i++, to += bytes) {
    int64_t value = 1 + (i + i / 5 * rank + 3 * rank) % 4;
    float narrow = value - 2.5;
    double wide = value - 2.5;
    memcpy(to, type.kind < REAL ? (void *)&value : bytes == 4 ? (void *)&narrow : (void *)&wide, bytes);
  }
}

static int call(bool own, enum collective collective, const void *in, void *out, int count, const int *parts,
                MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  switch (collective) {
  case ALLREDUCE: return (own ? PMPI_Allreduce : MPI_Allreduce)(in, out, count, type, op, comm);
  case REDUCE: return (own ? PMPI_Reduce : MPI_Reduce)(in, out, count, type, op, 1, comm);
  case BLOCKS: return (own ? PMPI_Reduce_scatter_block : MPI_Reduce_scatter_block)(in, out, count, type, op, comm);
  default: return (own ? PMPI_Reduce_scatter : MPI_Reduce_scatter)(in, out, parts, type, op, comm);
  }
}

// Rank `odd` places its buffers as `placement` says, and the others keep theirs apart.
static void compare(MPI_Comm comm, enum collective collective, Type type, MPI_Op op, int count,
                    enum placement placement, int odd) {
  int me, ranks, parts[MOST_RANKS], whole = 0, bytes = bytes_of(type);
  MPI_Comm_rank(comm, &me);
  MPI_Comm_size(comm, &ranks);
  for (int r = 0; r < ranks; r++) whole += parts[r] = r == 1 ? 0 : count + r;
  int in_count = collective == PARTS ? whole : collective == BLOCKS ? count * ranks : count;
  int out_count = collective == PARTS ? parts[me] : collective == REDUCE && me != 1 ? 0 : count;
  snprintf(context, sizeof context, "(%s, op %d, collective %d, count %d, placement %d on rank %d)", type.name,
           (int)MPI_Op_c2f(op), collective, count, placement, odd);

  size_t room = (size_t)in_count * bytes + 2;
  char *original = malloc(room), *expected = malloc(room), *first = malloc(room), *second = malloc(room);
  fill(original, type, in_count);
  PASSED(call(true, collective, original, expected, count, parts, type.handle, op, comm));

  if (me != odd && odd >= 0) placement = APART;
  bool is_in_place = (placement == IN_PLACE || placement == MISALIGNED_IN_PLACE) && (collective != REDUCE || me == 1);
  int shift = placement == MISALIGNED || placement == MISALIGNED_IN_PLACE;
  char *in = first + shift, *out = is_in_place || placement == ALIASED ? in : second + shift;
  memset(second, 0x55, room);
  memcpy(in, original, in_count * bytes);
  char *given = out_count == 0 && !is_in_place ? NULL : out;
  SERVED(call(false, collective, is_in_place ? MPI_IN_PLACE : in, given, count, parts, type.handle, op, comm));
  CHECK(!memcmp(out, expected, out_count * bytes));
  CHECK(out == in || (out[out_count * bytes] == 0x55 && !memcmp(in, original, in_count * bytes)));
  free(original), free(expected), free(first), free(second);
  *context = 0;
}

// Only the least and the greatest tell signed from unsigned. Some MPIs get these wrong themselves.
static void check_sign(Type type) {
  int64_t value = rank == 0 ? -1 : 1, greatest = 0, expected = 0, all_ones = -1, one = 1;
  SERVED(MPI_Allreduce(&value, &greatest, 1, type.handle, MPI_MAX, WORLD));
  memcpy(&expected, type.kind == SIGNED ? &one : &all_ones, bytes_of(type));
  CHECK(greatest == expected);
}

static void every_type_and_operation(void) {
  MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR};
  for (const Type *type = types; type < types + LENGTH(types); type++) {
    if (type->handle == MPI_DATATYPE_NULL) continue;
    int end = type->kind == COMPLEX ? 1 : type->kind == REAL ? 4 : 7;
    for (int op = type->kind == BYTES ? 4 : 0; op < end; op++) compare(WORLD, ALLREDUCE, *type, ops[op], 37, APART, -1);
    if (type->kind <= UNSIGNED) check_sign(*type);
  }
}

static void every_collective_and_placement(MPI_Comm comm) {
  for (int collective = 0; collective < COLLECTIVES; collective++) {
    compare(comm, collective, types[0], MPI_MAX, 300001, APART, -1);
    compare(comm, collective, types[0], MPI_SUM, 300001, IN_PLACE, -1);
    for (int placement = 0; placement < PLACEMENTS; placement++)
      for (int odd = 1; odd < 3; odd++) compare(comm, collective, types[odd - 1], MPI_SUM, 5, placement, odd);
  }
  SERVED(MPI_Barrier(comm));
}

// Rank 0 takes another way in than the others, and must still meet them.
static void other_bindings(void) {
  int in[MOST_RANKS], out[MOST_RANKS], ones[MOST_RANKS], one = 1, root = 0;
  for (int r = 0; r < size; r++) in[r] = r + 1, ones[r] = 1;
  for (int collective = 0; collective < COLLECTIVES; collective++) {
    long before = passed;
    memcpy(out, in, sizeof in);
    if (rank != 0) {
      if (collective == REDUCE) MPI_Reduce(in, out, 1, MPI_INT, MPI_SUM, root, WORLD);
      else call(false, collective, in, out, 1, ones, MPI_INT, MPI_SUM, WORLD);
    } else {
#if defined OPEN_MPI
      const char *names[] = {"mpi_allreduce_", "mpi_reduce_f08_", "mpi_reduce_scatter_block_f08_", "mpi_reduce_scatter_"};
      void *routine = dlsym(RTLD_DEFAULT, names[collective]), *in_place = dlsym(RTLD_DEFAULT, "mpi_fortran_in_place_");
      MPI_Fint type = MPI_Type_c2f(MPI_INTEGER), op = MPI_Op_c2f(MPI_SUM), comm = MPI_Comm_c2f(WORLD), error = -1;
      typedef void Plain(void *, int *, int *, int *, int *, int *, int *);
      typedef void Rooted(void *, int *, int *, int *, int *, int *, int *, int *);
      if (collective == REDUCE) ((Rooted *)routine)(in_place, out, &one, &type, &op, &root, &comm, NULL);
      else ((Plain *)routine)(in_place, out, ones, &type, &op, &comm, &error);
      CHECK(collective == REDUCE || error == MPI_SUCCESS);
#elif MPI_VERSION >= 4
      MPI_Count counts[MOST_RANKS];
      for (int r = 0; r < size; r++) counts[r] = 1;
      if (collective == ALLREDUCE) MPI_Allreduce_c(in, out, one, MPI_INT, MPI_SUM, WORLD);
      if (collective == REDUCE) MPI_Reduce_c(in, out, one, MPI_INT, MPI_SUM, root, WORLD);
      if (collective == BLOCKS) MPI_Reduce_scatter_block_c(in, out, one, MPI_INT, MPI_SUM, WORLD);
      if (collective == PARTS) MPI_Reduce_scatter_c(in, out, counts, MPI_INT, MPI_SUM, WORLD);
#else
      if (collective == REDUCE) MPI_Reduce(in, out, one, MPI_INT, MPI_SUM, root, WORLD);
      else call(false, collective, in, out, one, ones, MPI_INT, MPI_SUM, WORLD);
#endif
    }
    CHECK(passed == before);
    CHECK(*out == (collective == REDUCE && rank != root ? 1 : collective < BLOCKS ? size : size * (rank + 1)));
  }
  void (*barrier)(MPI_Fint *, MPI_Fint *) = dlsym(RTLD_DEFAULT, "mpi_barrier_f08_");
  MPI_Fint world = MPI_Comm_c2f(WORLD), error = -1;
  SERVED(rank == 0 ? (barrier(&world, &error), error) : MPI_Barrier(WORLD));
}

// Rank 1 reaches the barrier only once rank 0, which is in it, has moved its message.
static void messages_keep_moving(void) {
  enum { BYTES = 4 << 20 };
  char *message = calloc(BYTES, 1);
  MPI_Request request = MPI_REQUEST_NULL;
  if (rank == 0) MPI_Isend(memset(message, 7, BYTES), BYTES, MPI_BYTE, 1, 0, WORLD, &request);
  if (rank == 1) MPI_Recv(message, BYTES, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
  SERVED(MPI_Barrier(WORLD));
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(rank > 1 || message[BYTES - 1] == 7);

  if (rank == 0) MPI_Irecv(message, 1, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
  if (rank == 1) MPI_Ssend(message, 1, MPI_BYTE, 0, 0, WORLD);
  SERVED(MPI_Barrier(WORLD));
  MPI_Wait(&request, MPI_STATUS_IGNORE);

  // The receiver always comes last, so it never waits in a call.
  if (rank == 0) MPI_Irecv(message, 1, MPI_BYTE, 1, 0, WORLD, &request);
  SERVED(MPI_Barrier(WORLD));
  if (rank == 1) usleep(20000), MPI_Issend(message, 1, MPI_BYTE, 0, 0, WORLD, &request);
  int has_arrived = 0;
  for (int round = 0; !has_arrived; round++) {
    CHECK(round < 200);
    if (rank == 0) usleep(30000);
    if (rank == 1) MPI_Test(&request, &has_arrived, MPI_STATUS_IGNORE);
    SERVED(MPI_Allreduce(MPI_IN_PLACE, &has_arrived, 1, MPI_INT, MPI_MAX, WORLD));
  }
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  free(message);
}

void results(void) {
  // As gfortran's -ffpe-trap does.
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
  calls_back = true;
  CHECK(is_served(WORLD));
  calls_back = false;
  every_type_and_operation();
  MPI_Comm reversed, halves;
  MPI_Comm_split(WORLD, 0, -rank, &reversed);
  every_collective_and_placement(reversed);
  MPI_Comm_split(WORLD, rank / 2, 0, &halves);
  CHECK(is_served(halves) == (rank / 2 * 2 + 1 < size));
  other_bindings();
  messages_keep_moving();
}
