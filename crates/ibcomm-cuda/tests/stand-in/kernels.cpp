// Modules and launches. The product's own kernels run here, one thread after another.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <dlfcn.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "driver.h"

#undef __global__
#undef __device__
#undef __forceinline__
#undef __launch_bounds__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)

using namespace stand_in;

namespace {

struct {
    unsigned x;
} blockIdx, threadIdx, gridDim;

// The running kernel's GPU, and the memory that it has touched.
int running_on;
std::vector<Window> touched;

__attribute__((noinline)) char* resolve(CUdeviceptr address, size_t size, bool write) {
    if (address & (size - 1)) fatal("kernel: a misaligned access of %zu bytes at %#llx", size, address);
    for (const Window& known : touched) {
        const size_t offset = address - known.start;
        if (offset < known.size && size <= known.size - offset && (known.writable || !write)) {
            return known.backing + offset;
        }
    }
    touched.push_back(window("kernel", running_on, address, size, write));
    return touched.back().backing + (address - touched.back().start);
}

template <class W>
W load(CUdeviceptr address) {
    return *reinterpret_cast<W*>(resolve(address, sizeof(W), false));
}

template <class W>
void store(CUdeviceptr address, W word) {
    *reinterpret_cast<W*>(resolve(address, sizeof(W), true)) = word;
}

}  // namespace

#include "fold.cu"

struct CUfunc_st {
    CUmodule module;
    void (*entry)(FoldArguments);
};

struct CUmod_st {
    CUcontext context;
    bool unloaded;
    std::map<std::string, CUfunc_st> functions;
};

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    FALLIBLE("cuModuleLoadData", CUDA_ERROR_OUT_OF_MEMORY);
    const uint32_t fatbin_magic = 0xBA55ED50;
    if (uintptr_t(image) % 8 || memcmp(image, &fatbin_magic, 4)) return CUDA_ERROR_INVALID_IMAGE;
    count("module_loads");
    *module = new CUmod_st{context, false, {}};
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    LOCKED;
    if (module->context != current("cuModuleUnload")) fatal("cuModuleUnload in another context");
    module->unloaded = true;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    FALLIBLE("cuModuleGetFunction", CUDA_ERROR_OUT_OF_MEMORY);
    void* entry = dlsym(RTLD_DEFAULT, name);
    if (!entry) return CUDA_ERROR_NOT_FOUND;
    count("kernel_loads");
    *function = &(module->functions[name] = {module, reinterpret_cast<void (*)(FoldArguments)>(entry)});
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    LOCKED;
    current("cuFuncGetAttribute");
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) fatal("that attribute is not simulated");
    *value = FOLD_THREADS;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
    FALLIBLE("cuLaunchKernel", CUDA_ERROR_LAUNCH_FAILED);
    if (!grid_x || grid_x > 0x7FFFFFFF || !block_x || block_x > FOLD_THREADS) return CUDA_ERROR_INVALID_VALUE;
    if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || shared_bytes || extra) {
        fatal("cuLaunchKernel: only one-dimensional launches with no shared memory are simulated");
    }
    if (function->module->context != context) return CUDA_ERROR_INVALID_HANDLE;
    count("launches");
    const FoldArguments arguments = *static_cast<FoldArguments*>(parameters[0]);
    enqueue("cuLaunchKernel", stream, [=] {
        if (function->module->unloaded) fatal("a kernel's module was unloaded before it ran");
        running_on = context->device;
        touched.clear();
        gridDim.x = grid_x;
        // Last block first, so that a kernel that counts on their order shows it.
        for (blockIdx.x = grid_x; blockIdx.x--;) {
            for (threadIdx.x = 0; threadIdx.x < block_x; ++threadIdx.x) function->entry(arguments);
        }
    });
    return CUDA_SUCCESS;
}
