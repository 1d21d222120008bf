// Uses the library as C++ does, exceptions included: they share an unwinder with its Rust.
#include <ibcomm.h>

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <vector>

static void check(ibcomm_result_t result) {
    if (result != IBCOMM_SUCCESS) throw std::runtime_error(ibcomm_last_error());
}

int main() {
    ibcomm_communicator_t *raw;
    check(ibcomm_from_env(&raw));
    std::unique_ptr<ibcomm_communicator_t, decltype(&ibcomm_destroy)> comm(raw, ibcomm_destroy);

    const int rank = ibcomm_rank(comm.get());
    std::vector<int> ranks(ibcomm_size(comm.get()));
    check(ibcomm_allgather(comm.get(), &rank, ranks.data(), 1, IBCOMM_I32));
    try {
        check(ibcomm_barrier(nullptr));
    } catch (const std::runtime_error &error) {
        std::printf("the last rank is %d, and %s\n", ranks.back(), error.what());
    }
    check(ibcomm_close(comm.get()));
}
