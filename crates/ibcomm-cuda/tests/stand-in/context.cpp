// Settings, counters, devices and contexts.

#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "driver.h"

namespace {

constexpr int max_devices = 16;
CUctx_st primary[max_devices];
bool initialized;

// A plain array, which outlives the destructors that call the driver as a thread ends.
constexpr int max_depth = 16;
thread_local CUcontext stack[max_depth];
thread_local int depth;

struct Counter {
    const char* name;
    uint64_t value;
};
Counter counters[] = {{"allocations", 0},  {"frees", 0},     {"pins", 0},       {"unpins", 0},
                      {"module_loads", 0}, {"ipc_opens", 0}, {"ipc_closes", 0}, {"launches", 0},
                      {"streams", 0},      {"events", 0},    {"kernel_loads", 0},
                      {"device_synchronizations", 0}};

uint64_t& counter(const char* name) {
    for (Counter& counter : counters) {
        if (!strcmp(counter.name, name)) return counter.value;
    }
    stand_in::fatal("there is no counter named %s", name);
}

int device_count() {
    const uint64_t count = stand_in::setting("GPUS", 1);
    if (count > max_devices) stand_in::fatal("at most %d GPUs are simulated", max_devices);
    return int(count);
}

CUresult check(CUdevice device) {
    if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
    return device >= 0 && device < device_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

#define ON_DEVICE(device) \
    LOCKED;               \
    if (const CUresult result = check(device)) return result

uint64_t number(const char* variable, const char* text) {
    char* end;
    const uint64_t value = strtoull(text, &end, 10);
    if (end == text || *end) stand_in::fatal("%s: `%s` is not a number", variable, text);
    return value;
}

}  // namespace

namespace stand_in {

std::mutex& mutex() {
    static auto& mutex = *new std::mutex;
    return mutex;
}

void fatal(const char* format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "CUDA stand-in: %s\n", message);
    _exit(99);
}

uint64_t setting(const char* name, uint64_t fallback) {
    const std::string variable = std::string("IBCOMM_STAND_IN_") + name;
    const char* text = getenv(variable.c_str());
    return text && *text ? number(variable.c_str(), text) : fallback;
}

void count(const char* name) { ++counter(name); }

bool must_fail(const char* call) {
    static const char* const wanted = getenv("IBCOMM_STAND_IN_FAIL");
    static uint64_t seen;
    if (!wanted || !*wanted) return false;
    const char* colon = strchr(wanted, ':');
    if (colon && std::string(wanted, colon) != call) return false;
    return ++seen == number("IBCOMM_STAND_IN_FAIL", colon ? colon + 1 : wanted);
}

CUcontext current(const char* call) {
    if (!depth) fatal("%s with no current context", call);
    if (!stack[depth - 1]->references) fatal("%s in a context that has been released", call);
    return stack[depth - 1];
}

bool can_access(int device, int peer) { return device == peer || !setting("NO_PEER_ACCESS", 0); }

}  // namespace stand_in

using namespace stand_in;

extern "C" uint64_t ibcomm_stand_in_count(const char* name) {
    LOCKED;
    return counter(name);
}

CUresult cuGetErrorName(CUresult error, const char** name) {
    switch (error) {
#define NAMED(code) case code: *name = #code; return CUDA_SUCCESS;
        NAMED(CUDA_SUCCESS)
        NAMED(CUDA_ERROR_INVALID_VALUE)
        NAMED(CUDA_ERROR_OUT_OF_MEMORY)
        NAMED(CUDA_ERROR_NOT_INITIALIZED)
        NAMED(CUDA_ERROR_NO_DEVICE)
        NAMED(CUDA_ERROR_INVALID_DEVICE)
        NAMED(CUDA_ERROR_INVALID_IMAGE)
        NAMED(CUDA_ERROR_INVALID_CONTEXT)
        NAMED(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
        NAMED(CUDA_ERROR_INVALID_HANDLE)
        NAMED(CUDA_ERROR_NOT_FOUND)
        NAMED(CUDA_ERROR_NOT_READY)
        NAMED(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        NAMED(CUDA_ERROR_LAUNCH_FAILED)
        NAMED(CUDA_ERROR_NOT_SUPPORTED)
        default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuGetErrorString(CUresult, const char** text) {
    *text = "reported by the stand-in";
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    LOCKED;
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (!device_count()) return CUDA_ERROR_NO_DEVICE;
    initialized = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    ON_DEVICE(0);
    *count = device_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    ON_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
    ON_DEVICE(device);
    snprintf(name, size, "Stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
    ON_DEVICE(device);
    memset(uuid->bytes, 'a' + device, sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    ON_DEVICE(device);
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; return CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; return CUDA_SUCCESS;
        default: fatal("device attribute %d is not simulated", attribute);
    }
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
    ON_DEVICE(device);
    // As for real, a device is not its own peer.
    *can = device != peer && can_access(device, peer);
    return check(peer);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    ON_DEVICE(device);
    primary[device] = {device, true, primary[device].references + 1};
    *context = &primary[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ON_DEVICE(device);
    if (!primary[device].references) fatal("a primary context was released once too often");
    --primary[device].references;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned) {
    ON_DEVICE(device);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    if (depth == max_depth) fatal("contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    if (!depth) fatal("cuCtxPopCurrent with no current context");
    --depth;
    if (context) *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (depth) --depth;
    return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    LOCKED;
    *context = depth ? stack[depth - 1] : nullptr;
    return initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuCtxGetDevice(CUdevice* device) {
    LOCKED;
    *device = current("cuCtxGetDevice")->device;
    return CUDA_SUCCESS;
}

// The version that cust calls, whatever the toolkit's is.
extern "C" CUresult cuCtxCreate_v2(CUcontext* context, unsigned, CUdevice device) {
    ON_DEVICE(device);
    *context = new CUctx_st{device, false, 1};
    return cuCtxPushCurrent(*context);
}

CUresult cuCtxDestroy(CUcontext context) {
    LOCKED;
    if (context->primary) fatal("cuCtxDestroy of a primary context");
    context->references = 0;
    if (depth && stack[depth - 1] == context) --depth;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    LOCKED;
    current("cuCtxGetStreamPriorityRange");
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return CUDA_SUCCESS;
}
