/* Device memory. The driver is found at run time, so that the program builds without CUDA. */
#include <dlfcn.h>

#include "check.h"

static void *driver, *stream;

static void *entry(const char *name) {
    void *found = dlsym(driver, name);
    CHECK(found != NULL);
    return found;
}

#define CU(name, parameters, ...) CHECK(((int(*) parameters)entry(#name))(__VA_ARGS__) == 0)

/* The last copy is only queued, so that a call which ignored the stream would read other bytes. */
static void *upload(const void *from, size_t bytes) {
    char *memory;
    CU(cuMemAlloc_v2, (char **, size_t), &memory, 2 * bytes);
    CU(cuMemcpyHtoD_v2, (void *, const void *, size_t), memory + bytes, from, bytes);
    CU(cuMemcpyDtoDAsync_v2, (void *, void *, size_t, void *), memory, memory + bytes, bytes, stream);
    return memory;
}

static void download(void *to, void *from, size_t bytes) {
    CU(cuMemcpyDtoH_v2, (void *, void *, size_t), to, from, bytes);
    CU(cuMemFree_v2, (void *), from);
}

/* It needs two ranks. */
void test_cuda(void) {
    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL);
    void *context;
    if (((int (*)(unsigned))entry("cuInit"))(0) != 0) {
        puts("no GPU");
        return;
    }
    CU(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    CU(cuCtxSetCurrent, (void *), context);

    ibcomm_communicator_t *world = join(), *comm;
    OK(ibcomm_duplicate(world, &comm));
    check_calls(ibcomm_on_cuda(comm, 0, NULL), &(struct memory){upload, download}, 3);
    CU(cuStreamCreate, (void **, unsigned), &stream, 0);
    ibcomm_communicator_t *gpu = ibcomm_on_cuda(comm, 0, stream);
    check_calls(gpu, &(struct memory){upload, download}, 10007);

    int host[4] = {1, 2, 3, 4}, *device = upload(host, sizeof host);
    REFUSED(ibcomm_broadcast(gpu, host, 4, IBCOMM_I32, 0), "host memory");
    REFUSED(ibcomm_broadcast(gpu, NULL, 4, IBCOMM_I32, 0), "buffer is NULL");
    REFUSED(ibcomm_allreduce(gpu, device, device + 1, 2, IBCOMM_I32, IBCOMM_SUM), "overlap");
    REFUSED(ibcomm_broadcast(ibcomm_on_cuda(comm, -1, NULL), device, 4, IBCOMM_I32, 0), "is -1");
    REFUSED(ibcomm_broadcast(ibcomm_on_cuda(comm, 99, stream), device, 4, IBCOMM_I32, 0), "cuda:99");

    /* The handle outlives a shrink, and one rank's device memory meets another's host memory. */
    OK(ibcomm_barrier(world));
    OK(ibcomm_shrink(comm, NULL));
    bool is_on_gpu = ibcomm_rank(comm) == 0;
    int *data = is_on_gpu ? device : host;
    OK(ibcomm_allreduce(is_on_gpu ? gpu : comm, data, data, 4, IBCOMM_I32, IBCOMM_SUM));
    download(is_on_gpu ? host : (int[4]){0}, device, sizeof host);
    CHECK(host[0] == 2 && host[3] == 8);
    leave(comm);
    leave(world);
}
