#include "spy.h"

#include <dirent.h>

int rank, size, takes_gpu_buffers;
_Thread_local long passed;
_Thread_local char context[200];
bool calls_back, has_probed_off_the_main_thread;

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
#define COUNTED(name, parameters, arguments) \
  int name parameters {                      \
    passed++;                                \
    return NEXT(name) arguments;             \
  }
#define REDUCTION(name, Count)                                                                    \
  COUNTED(name, (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op, MPI_Comm comm), \
          (in, out, count, type, op, comm))

COUNTED(PMPI_Barrier, (MPI_Comm comm), (comm))
COUNTED(PMPI_Reduce, (const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, int root, MPI_Comm comm),
        (in, out, count, type, op, root, comm))
REDUCTION(PMPI_Allreduce, int)
REDUCTION(PMPI_Reduce_scatter_block, int)
REDUCTION(PMPI_Reduce_scatter, const int *)
#if MPI_VERSION >= 4
COUNTED(PMPI_Reduce_c, (const void *in, void *out, MPI_Count count, MPI_Datatype type, MPI_Op op, int root, MPI_Comm comm),
        (in, out, count, type, op, root, comm))
REDUCTION(PMPI_Allreduce_c, MPI_Count)
REDUCTION(PMPI_Reduce_scatter_block_c, MPI_Count)
REDUCTION(PMPI_Reduce_scatter_c, const MPI_Count *)
#endif

int PMPI_Iallgather(const void *in, int in_count, MPI_Datatype in_type, void *out, int out_count,
                    MPI_Datatype out_type, MPI_Comm comm, MPI_Request *request) {
  if (calls_back) {
    PASSED(MPI_Barrier(comm));
    passed--;
  }
  return NEXT(PMPI_Iallgather)(in, in_count, in_type, out, out_count, out_type, comm, request);
}

int PMPI_Iprobe(int source, int tag, MPI_Comm comm, int *found, MPI_Status *status) {
  if (gettid() != getpid()) has_probed_off_the_main_thread = true;
  return NEXT(PMPI_Iprobe)(source, tag, comm, found, status);
}

int MPIX_Query_cuda_support(void) { return takes_gpu_buffers; }

void fail(const char *file, int line, const char *what) {
  fprintf(stderr, "%s:%d: on rank %d, not %s %s\n", file, line, rank, what, context);
  exit(1);
}

bool is_served(MPI_Comm comm) {
  int one = 1, sum = 0, ranks;
  long before = passed;
  MPI_Comm_size(comm, &ranks);
  CHECK(MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS && sum == ranks);
  return passed == before;
}

MPI_Comm duplicate(void) {
  MPI_Comm comm;
  MPI_Comm_dup(WORLD, &comm);
  return comm;
}

int count_entries(const char *folder) {
  DIR *entries = opendir(folder);
  int count = 0;
  CHECK(entries);
  while (readdir(entries)) count++;
  closedir(entries);
  return count;
}
