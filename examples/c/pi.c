/*
 * Integrates 4 / (1 + x * x) from 0 to 1, each rank a share of the slices.
 *
 *   cargo xtask install --prefix ~/.local
 *   cmake -S examples/c -B build -D CMAKE_PREFIX_PATH=~/.local && cmake --build build
 *   ibcomm run -n 4 build/pi
 */
#include <ibcomm.h>
#include <stdio.h>
#include <stdlib.h>

enum { SLICES = 1000000 };

/* A result is also an exit code. The other ranks hear of an exit by themselves. */
static void check(ibcomm_result_t result) {
    if (result != IBCOMM_SUCCESS) {
        fprintf(stderr, "pi: %s\n", ibcomm_last_error());
        exit((int)result);
    }
}

int main(void) {
    ibcomm_communicator_t *comm;
    check(ibcomm_from_env(&comm));
    int rank = ibcomm_rank(comm), size = ibcomm_size(comm);

    double share = 0, pi;
    for (int slice = rank; slice < SLICES; slice += size) {
        double x = (slice + 0.5) / SLICES;
        share += 4 / (1 + x * x) / SLICES;
    }
    check(ibcomm_allreduce(comm, &share, &pi, 1, IBCOMM_F64, IBCOMM_SUM));
    printf("rank %d of %d: pi is %.9f\n", rank, size, pi);

    check(ibcomm_close(comm));
    check(ibcomm_destroy(comm));
    return 0;
}
