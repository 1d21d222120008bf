// Pinned host memory, and copies. A range is checked when it is queued, and again when it is used.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "driver.h"

using namespace stand_in;

namespace {

auto& pinned = *new std::map<uintptr_t, size_t>;

// The start of the pinned range that overlaps this one, or zero.
uintptr_t overlapping(const void* start, size_t size) {
    auto next = pinned.lower_bound(uintptr_t(start) + size);
    if (next == pinned.begin()) return 0;
    --next;
    return next->first + next->second > uintptr_t(start) ? next->first : 0;
}

bool is_pinned(const char* call, const void* start, size_t size) {
    const uintptr_t base = overlapping(start, size);
    if (base && (base > uintptr_t(start) || uintptr_t(start) + size > base + pinned[base])) {
        fatal("%s: host memory that is only partly in one pinned range", call);
    }
    return base;
}

// Pageable memory makes a copy wait, which ibcomm's own streams, the non-blocking ones, never may.
bool is_direct(const char* call, const void* start, size_t size, CUstream stream) {
    if (is_pinned(call, start, size)) return true;
    if (is_non_blocking(call, stream)) fatal("%s with host memory that is not pinned", call);
    return false;
}

void still_pinned(const char* call, const void* start, size_t size) {
    if (!is_pinned(call, start, size)) fatal("%s: its host memory was unpinned before it ran", call);
}

// A range of device memory, which must be valid now and whenever its bytes are asked for.
struct Range {
    const char* call;
    int device;
    CUdeviceptr start;
    size_t size;
    bool write;

    Range(const char* call, CUdeviceptr start, size_t size, bool write)
        : call(call), device(current(call)->device), start(start), size(size), write(write) {
        bytes();
    }

    char* bytes() const {
        const Window found = window(call, device, start, size, write);
        return found.backing + (start - found.start);
    }
};

CUresult upload(const char* call, CUdeviceptr to, const void* from, size_t size, CUstream stream) {
    FALLIBLE(call, CUDA_ERROR_LAUNCH_FAILED);
    if (!size) return CUDA_SUCCESS;
    const Range range(call, to, size, true);
    if (is_direct(call, from, size, stream)) {
        enqueue(call, stream, [=] {
            still_pinned(call, from, size);
            memcpy(range.bytes(), from, size);
        });
    } else {
        // The driver stages pageable memory, and returns before it reaches the device.
        std::vector<char> staged(static_cast<const char*>(from), static_cast<const char*>(from) + size);
        enqueue(call, stream, [=, staged = std::move(staged)] { memcpy(range.bytes(), staged.data(), size); });
    }
    return CUDA_SUCCESS;
}

CUresult download(const char* call, void* to, CUdeviceptr from, size_t size, CUstream stream) {
    FALLIBLE(call, CUDA_ERROR_LAUNCH_FAILED);
    if (!size) return CUDA_SUCCESS;
    const Range range(call, from, size, false);
    const bool direct = is_direct(call, to, size, stream);
    enqueue(call, stream, [=] {
        if (direct) still_pinned(call, to, size);
        memcpy(to, range.bytes(), size);
    });
    if (!direct) synchronize(lock, call, stream);
    return CUDA_SUCCESS;
}

CUresult copy(const char* call, CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    FALLIBLE(call, CUDA_ERROR_LAUNCH_FAILED);
    if (!size) return CUDA_SUCCESS;
    if (to < from + size && from < to + size) fatal("%s between ranges that overlap", call);
    const Range source(call, from, size, false), target(call, to, size, true);
    enqueue(call, stream, [=] { memcpy(target.bytes(), source.bytes(), size); });
    return CUDA_SUCCESS;
}

template <class T>
CUresult fill(CUdeviceptr to, T value, size_t count, CUstream stream) {
    const char* call = "cuMemset";
    FALLIBLE(call, CUDA_ERROR_LAUNCH_FAILED);
    if (!count) return CUDA_SUCCESS;
    if (to % sizeof(T)) return CUDA_ERROR_INVALID_VALUE;
    const Range range(call, to, count * sizeof(T), true);
    enqueue(call, stream, [=] { std::fill_n(reinterpret_cast<T*>(range.bytes()), count, value); });
    return CUDA_SUCCESS;
}

}  // namespace

CUresult cuMemHostRegister(void* start, size_t size, unsigned) {
    FALLIBLE("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY);
    if (!start || !size) return CUDA_ERROR_INVALID_VALUE;
    if (overlapping(start, size)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    count("pins");
    pinned[uintptr_t(start)] = size;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* start) {
    LOCKED;
    current("cuMemHostUnregister");
    if (!pinned.erase(uintptr_t(start))) fatal("cuMemHostUnregister of memory that is not pinned");
    void* page = static_cast<char*>(start) - uintptr_t(start) % getpagesize();
    if (msync(page, 1, MS_ASYNC)) fatal("host memory was unmapped while it was pinned");
    count("unpins");
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void** start, size_t size) {
    *start = malloc(size);
    const CUresult result = cuMemHostRegister(*start, size, 0);
    if (result) free(*start);
    return result;
}

CUresult cuMemFreeHost(void* start) {
    const CUresult result = cuMemHostUnregister(start);
    free(start);
    return result;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
    return upload("cuMemcpyHtoDAsync", to, from, size, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
    return download("cuMemcpyDtoHAsync", to, from, size, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return copy("cuMemcpyDtoDAsync", to, from, size, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
    if (const CUresult result = upload("cuMemcpyHtoD", to, from, size, nullptr)) return result;
    LOCKED;
    if (size && is_pinned("cuMemcpyHtoD", from, size)) synchronize(lock, "cuMemcpyHtoD", nullptr);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
    if (const CUresult result = download("cuMemcpyDtoH", to, from, size, nullptr)) return result;
    LOCKED;
    if (size && is_pinned("cuMemcpyDtoH", to, size)) synchronize(lock, "cuMemcpyDtoH", nullptr);
    return CUDA_SUCCESS;
}

// In spite of their names, these do not wait for the device.

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
    return copy("cuMemcpyDtoD", to, from, size, nullptr);
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t n) { return fill(to, value, n, nullptr); }
CUresult cuMemsetD16(CUdeviceptr to, unsigned short value, size_t n) { return fill(to, value, n, nullptr); }
CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t n) { return fill(to, value, n, nullptr); }

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t n, CUstream stream) {
    return fill(to, value, n, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t n, CUstream stream) {
    return fill(to, value, n, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t n, CUstream stream) {
    return fill(to, value, n, stream);
}
