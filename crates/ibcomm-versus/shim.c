// All of the benchmark that depends on the MPI. `cargo xtask bench-peers` compiles it with each
// peer's mpicc, and src/peer.rs loads it. An MPI error ends the job, as it does by default.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>

static long ucc_posts;

// Open MPI falls back from UCC silently, so the collectives that reach UCC are counted on the way.
int ucc_collective_post(void *request) {
  static int (*post)(void *);
  if (!post) post = (int (*)(void *))dlsym(RTLD_NEXT, "ucc_collective_post");
  // As a plug-in's dependency, the library is not among the global symbols.
  if (!post) post = (int (*)(void *))dlsym(dlopen("libucc.so.1", RTLD_LAZY | RTLD_NOLOAD), "ucc_collective_post");
  ucc_posts++;
  return post(request);
}

long peer_ucc_posts(void) { return ucc_posts; }

const char *peer_start(int *rank, int *size) {
  static char version[MPI_MAX_LIBRARY_VERSION_STRING];
  int length;
  MPI_Init(0, 0);
  MPI_Comm_rank(MPI_COMM_WORLD, rank);
  MPI_Comm_size(MPI_COMM_WORLD, size);
  MPI_Get_library_version(version, &length);
  return version;
}

void peer_finish(void) { MPI_Finalize(); }

void peer_barrier(void) { PMPI_Barrier(MPI_COMM_WORLD); }

void peer_allreduce(const float *in, float *out, int count) {
  PMPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

// These reach the drop-in, if that is preloaded.
void drop_in_barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

void drop_in_allreduce(const float *in, float *out, int count) {
  MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void peer_broadcast(float *data, int count, int root) {
  PMPI_Bcast(data, count, MPI_FLOAT, root, MPI_COMM_WORLD);
}

void peer_reduce_scatter(const float *in, float *out, int part) {
  PMPI_Reduce_scatter_block(in, out, part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void peer_allgather(const float *in, float *out, int part) {
  PMPI_Allgather(in, part, MPI_FLOAT, out, part, MPI_FLOAT, MPI_COMM_WORLD);
}

void peer_alltoall(const float *in, float *out, int part) {
  PMPI_Alltoall(in, part, MPI_FLOAT, out, part, MPI_FLOAT, MPI_COMM_WORLD);
}

void peer_gather_bytes(const void *in, void *out, int part) {
  PMPI_Allgather(in, part, MPI_BYTE, out, part, MPI_BYTE, MPI_COMM_WORLD);
}
