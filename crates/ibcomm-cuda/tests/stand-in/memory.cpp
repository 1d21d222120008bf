// Device memory. Its addresses fault on the host and are never reused; the bytes live elsewhere, in
// a file that CUDA IPC hands to other processes.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>

#include "driver.h"

using namespace stand_in;

namespace {

constexpr size_t granule = 2 << 20;

enum class Kind { allocated, imported, reserved };

struct Region {
    Kind kind;
    CUcontext context;
    int device;
    size_t size;
    char* backing;
    int file;
    // The size of each mapped part, by its address.
    std::map<CUdeviceptr, size_t> mapped;
    int references;
};

struct Handle {
    pid_t process;
    int file;
    ino_t inode;
    size_t size;
    int device;
};
static_assert(sizeof(Handle) <= sizeof(CUipcMemHandle));

auto& regions = *new std::map<CUdeviceptr, Region>;

size_t capacity() { return setting("MEMORY", size_t(2) << 30); }

size_t used(int device) {
    size_t total = 0;
    for (const auto& [start, region] : regions) {
        if (region.kind == Kind::allocated && region.device == device) total += region.size;
    }
    return total;
}

char* map(size_t size, int access, int flags, int file) {
    void* start = mmap(nullptr, size, access, flags | MAP_NORESERVE, file, 0);
    if (start == MAP_FAILED) fatal("cannot map %zu bytes: %m", size);
    return static_cast<char*>(start);
}

int create_file(size_t size) {
    const int file = memfd_create("stand-in-gpu", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, size)) fatal("cannot make a file of %zu bytes: %m", size);
    return file;
}

// Unlike flock's, these locks do not pass to a forked child, which has imported nothing.
bool try_lock(int file, short type) {
    struct flock whole = {};
    whole.l_type = type;
    return !fcntl(file, F_SETLK, &whole);
}

ino_t inode(int file) {
    struct stat status;
    return fstat(file, &status) ? 0 : status.st_ino;
}

CUdeviceptr add(Kind kind, CUcontext context, int device, size_t size, int file) {
    // The extra granule leaves a gap, so that an overrun never lands in a neighbour.
    const auto start = CUdeviceptr(map(size + granule, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1));
    char* backing = map(size, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    Region& region = regions[start] = {kind, context, device, size, backing, file, {}, 1};
    if (kind != Kind::reserved) region.mapped[start] = size;
    return start;
}

void discard(CUdeviceptr start) {
    munmap(regions[start].backing, regions[start].size);
    close(regions[start].file);
    regions.erase(start);
}

Region& exactly(const char* call, CUdeviceptr start, Kind kind) {
    const auto found = regions.find(start);
    if (found == regions.end() || found->second.kind != kind) {
        fatal("%s of %#llx, which is not the start of live memory of that kind", call, start);
    }
    return found->second;
}

std::pair<const CUdeviceptr, Region>* containing(CUdeviceptr address) {
    auto next = regions.upper_bound(address);
    if (next == regions.begin()) return nullptr;
    --next;
    return address - next->first < next->second.size ? &*next : nullptr;
}

std::pair<CUdeviceptr, size_t> mapping(CUdeviceptr address) {
    if (const auto* found = containing(address)) {
        for (const auto& [start, size] : found->second.mapped) {
            if (address - start < size) return {start, size};
        }
    }
    return {0, 0};
}

}  // namespace

Window stand_in::window(const char* what, int device, CUdeviceptr address, size_t size, bool write) {
    auto [start, length] = mapping(address);
    if (!length) fatal("%s: %#llx is not live device memory", what, address);
    const auto& [base, region] = *containing(address);
    while (region.mapped.count(start + length)) length += region.mapped.at(start + length);
    if (size > start + length - address) {
        fatal("%s: %zu bytes at %#llx run past the end of their allocation", what, size, address);
    }
    const bool imported = region.kind == Kind::imported;
    if (!imported && region.device != device) fatal("%s: %#llx is on another GPU", what, address);
    if (imported && write) fatal("%s: a write to another process's memory", what);
    return {start, length, region.backing + (start - base), !imported};
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
    *bytes = capacity();
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    LOCKED;
    *total = capacity();
    *free = *total - used(current("cuMemGetInfo")->device);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
    FALLIBLE("cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY);
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    if (size > capacity() - used(context->device)) return CUDA_ERROR_OUT_OF_MEMORY;
    count("allocations");
    *start = add(Kind::allocated, context, context->device, size, create_file(size));
    // New memory is not zero. Only its start is soiled, so that the rest costs nothing until used.
    memset(regions[*start].backing, 0xA5, std::min<size_t>(size, 16 << 20));
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr start) {
    LOCKED;
    current("cuMemFree");
    // An importer holds a shared lock, which its death releases too.
    if (!try_lock(exactly("cuMemFree", start, Kind::allocated).file, F_WRLCK)) {
        fatal("cuMemFree of exported memory that another process still has open");
    }
    count("frees");
    discard(start);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
    LOCKED;
    current("cuMemGetAddressRange");
    const auto found = mapping(address);
    if (!found.second) return CUDA_ERROR_NOT_FOUND;
    if (start) *start = found.first;
    if (size) *size = found.second;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
    LOCKED;
    current("cuPointerGetAttributes");
    const auto* found = mapping(address).second ? containing(address) : nullptr;
    for (unsigned i = 0; i < count; ++i) {
        const auto set = [&](auto value) { memcpy(values[i], &value, sizeof value); };
        switch (attributes[i]) {
            case CU_POINTER_ATTRIBUTE_CONTEXT: set(found ? found->second.context : nullptr); break;
            case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: set(found ? int(CU_MEMORYTYPE_DEVICE) : 0); break;
            case CU_POINTER_ATTRIBUTE_IS_MANAGED: set(0u); break;
            case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: set(found ? found->second.device : -2); break;
            case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: set(found ? found->first : 0); break;
            case CU_POINTER_ATTRIBUTE_RANGE_SIZE: set(found ? found->second.size : 0); break;
            default: fatal("pointer attribute %d is not simulated", attributes[i]);
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* opaque, CUdeviceptr start) {
    FALLIBLE("cuIpcGetMemHandle", CUDA_ERROR_NOT_SUPPORTED);
    if (setting("NO_IPC_EXPORT", 0)) return CUDA_ERROR_NOT_SUPPORTED;
    const Region& region = exactly("cuIpcGetMemHandle", start, Kind::allocated);
    const Handle handle{getpid(), region.file, inode(region.file), region.size, region.device};
    *opaque = {};
    memcpy(opaque, &handle, sizeof handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* start, CUipcMemHandle opaque, unsigned flags) {
    FALLIBLE("cuIpcOpenMemHandle", CUDA_ERROR_NOT_SUPPORTED);
    if (setting("NO_IPC_IMPORT", 0)) return CUDA_ERROR_NOT_SUPPORTED;
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    Handle handle;
    memcpy(&handle, &opaque, sizeof handle);
    if (handle.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (!can_access(context->device, handle.device)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    for (auto& [address, region] : regions) {
        if (region.kind == Kind::imported && region.context == context &&
            inode(region.file) == handle.inode) {
            count("ipc_opens");
            ++region.references;
            *start = address;
            return CUDA_SUCCESS;
        }
    }
    const auto path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    struct stat status;
    if (stat(path.c_str(), &status) || status.st_ino != handle.inode) return CUDA_ERROR_INVALID_HANDLE;
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
    if (!try_lock(file, F_RDLCK)) fatal("cuIpcOpenMemHandle of memory that is being freed");
    count("ipc_opens");
    *start = add(Kind::imported, context, handle.device, handle.size, file);
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
    LOCKED;
    current("cuIpcCloseMemHandle");
    Region& region = exactly("cuIpcCloseMemHandle", start, Kind::imported);
    count("ipc_closes");
    if (!--region.references) discard(start);
    return CUDA_SUCCESS;
}

// As much of virtual memory management as makes one range out of several mappings.

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr, unsigned long long) {
    LOCKED;
    if (size % granule) return CUDA_ERROR_INVALID_VALUE;
    *start = add(Kind::reserved, nullptr, 0, size, create_file(size));
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
    LOCKED;
    if (!exactly("cuMemAddressFree", start, Kind::reserved).mapped.empty()) return CUDA_ERROR_INVALID_VALUE;
    discard(start);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long) {
    *handle = properties->location.id;
    return size % granule ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
    LOCKED;
    auto* found = containing(start);
    if (!found || found != containing(start + size - 1)) return CUDA_ERROR_INVALID_VALUE;
    found->second.device = int(handle);
    found->second.mapped[start] = size;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access, size_t) {
    LOCKED;
    window("cuMemSetAccess", access->location.id, start, size, true);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t) {
    LOCKED;
    auto* found = containing(start);
    return found && found->second.mapped.erase(start) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
