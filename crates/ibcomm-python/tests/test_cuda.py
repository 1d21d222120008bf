"""Device memory through DLPack: on a GPU, or on the stand-in for its driver."""

import ctypes as c

import ibcomm
import numpy as np
import pytest
from dlpack import CUDA, Raw, with_current_stream
from job import fork, need, ranks, refused

LENGTH = 300_000
NON_BLOCKING = 1
DELAY_MICROSECONDS = 200_000


def why_not(_):
    """With no driver in reach, a CUDA build cannot even be imported."""
    try:
        ibcomm.Communicator.from_env().send(Raw(1 << 20, 1, device=CUDA), dest=1)
    except ibcomm.InvalidArgumentError:
        return None
    except ibcomm.Error as error:
        return error


@pytest.fixture(scope="module", autouse=True)
def cuda():
    [error] = fork(1, why_not)
    if isinstance(error, ibcomm.UnsupportedError):
        assert "built without the cuda feature" in str(error)
    need(error is None, "cuda", str(error))


class Gpu:
    """The driver, with a stream that the default one does not wait for."""

    def __init__(self):
        self.driver, context = c.CDLL("libcuda.so.1"), c.c_void_p()
        self.stream = c.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", c.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", c.byref(self.stream), NON_BLOCKING)

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*arguments) == 0, name

    def filled_late(self, value):
        """Memory whose values are still queued on the stream."""
        memory, length = c.c_uint64(), c.c_size_t(LENGTH)
        self.call("cuMemAlloc_v2", c.byref(memory), c.c_size_t(4 * LENGTH))
        self.call("cuMemsetD32Async", memory, 0, length, self.stream)
        sleep = c.CDLL(None).usleep
        self.call("cuLaunchHostFunc", self.stream, sleep, c.c_void_p(DELAY_MICROSECONDS))
        self.call("cuMemsetD32Async", memory, value, length, self.stream)
        return memory.value

    def values_at(self, address):
        data = np.empty(LENGTH, "int32")
        self.call("cuMemcpyDtoH_v2", data.ctypes, c.c_uint64(address), c.c_size_t(data.nbytes))
        return set(data)


def told_a_stream(gpu):
    """A producer that makes its consumer's stream wait for its own, as CuPy does."""

    class Told(Raw):
        def __dlpack__(self, *, stream, **rest):
            event = c.c_void_p()
            gpu.call("cuEventCreate", c.byref(event), 0)
            gpu.call("cuEventRecord", event, gpu.stream)
            gpu.call("cuStreamWaitEvent", c.c_void_p(stream), event, 0)
            return super().__dlpack__(**rest)

    return Told


def telling_its_stream(gpu):
    return with_current_stream(gpu.stream.value)


@pytest.mark.parametrize("producer", [told_a_stream, telling_its_stream])
@ranks(2)
def test_a_call_follows_the_producers_stream(comm, producer):
    gpu = Gpu()
    Array = producer(gpu)
    addresses = [gpu.filled_late(comm.rank + 1) for _ in range(2)]
    first, second = (Array(address, LENGTH, CUDA) for address in addresses)
    comm.allreduce(first)
    assert gpu.values_at(addresses[0]) == {3}

    late = Array(gpu.filled_late(10), LENGTH, CUDA)
    comm.start_allreduce(late, second).wait()
    assert gpu.values_at(addresses[1]) == {20}


@ranks(2)
def test_ranks_may_mix_host_and_device_but_one_call_may_not(comm):
    gpu, on_host = Gpu(), np.full(LENGTH, 5, "int32")
    address = gpu.filled_late(2)
    on_device = telling_its_stream(gpu)(address, LENGTH, CUDA)
    with refused("the input is int32 on cuda:0, but the output is int32 on the host"):
        comm.allreduce(on_device, on_host)
    comm.allreduce(on_host if comm.rank == 0 else on_device)
    assert (set(on_host) if comm.rank == 0 else gpu.values_at(address)) == {7}
