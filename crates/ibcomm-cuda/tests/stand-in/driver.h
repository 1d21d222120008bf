// What the parts of the stand-in share. One lock guards all state; only host callbacks run without.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

struct CUctx_st {
    int device;
    bool primary;
    int references;
};

namespace stand_in {

using Lock = std::unique_lock<std::mutex>;
std::mutex& mutex();

// Reports a misuse of the driver, and ends the process with status 99.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fatal(const char* format, ...);

// The number in the variable IBCOMM_STAND_IN_<name>.
uint64_t setting(const char* name, uint64_t fallback);

// Adds one to a counter that `ibcomm_stand_in_count` reads.
void count(const char* counter);

// Whether this is the call that IBCOMM_STAND_IN_FAIL names.
bool must_fail(const char* call);

// The calling thread's context, which must exist.
CUcontext current(const char* call);

bool can_access(int device, int peer);

// Device memory that is contiguous both in the device's address space and in its backing.
struct Window {
    CUdeviceptr start;
    size_t size;
    char* backing;
    bool writable;
};

// The window that holds the range, which must be live memory that `device` can reach.
Window window(const char* what, int device, CUdeviceptr address, size_t size, bool write);

// The context that a stream belongs to; for the default stream, the current one.
CUcontext context_of(const char* call, CUstream stream);
bool is_non_blocking(const char* call, CUstream stream);

// Queues work, which runs some time later, on another thread, under the lock.
void enqueue(const char* call, CUstream stream, std::function<void()> work);
void synchronize(Lock& lock, const char* call, CUstream stream);

}  // namespace stand_in

#define LOCKED stand_in::Lock lock(stand_in::mutex())

// Opens a call that needs a current context, and that a test can make fail.
#define FALLIBLE(call, error)                                       \
    LOCKED;                                                         \
    [[maybe_unused]] const CUcontext context = stand_in::current(call); \
    if (stand_in::must_fail(call)) return error
