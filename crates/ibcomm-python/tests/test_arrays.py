"""An array works, or is refused by name. It is never misread."""

import array
import ctypes
import sys

import ibcomm
import numpy as np
import pytest
from dlpack import IS_COPIED, READ_ONLY, ROCM, BeforeVersions, OnlyDLPack, Raw
from job import ranks, refused
from numpy.testing import assert_array_equal as assert_equal

protocols = pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack, BeforeVersions])


def read_only(data):
    data.flags.writeable = False
    return data


@protocols
@ranks(2)
def test_each_protocol_works_in_the_arrays_own_memory(comm, wrap):
    for dtype in ("float16", "float32", "int64", "complex128"):
        whole = np.ones((4, 1, 3), dtype)
        references = sys.getrefcount(whole)
        comm.allreduce(wrap(whole[1:3]))
        comm.start_allreduce(wrap(whole[2:]), wrap(whole[:2])).wait()
        assert_equal(whole[:, 0, 0], [4, 2, 2, 1])
        assert sys.getrefcount(whole) == references


@ranks(2)
def test_the_standard_librarys_arrays(comm):
    numbers, in_c = array.array("d", [1.5, comm.rank]), (ctypes.c_int16 * 2)(-3, comm.rank)
    comm.allreduce(numbers)
    comm.allreduce(in_c)
    assert (list(numbers), list(in_c)) == ([3, 1], [-6, 1])


@protocols
@ranks(2)
def test_strided_arrays_are_refused(comm, wrap):
    grid = np.ones((4, 6))
    for view in (grid[:, ::2], grid[::-1], grid[:, :3], grid[:, 0]):
        with refused("the data is strided"):
            comm.allreduce(wrap(view))
    with refused("the output is Fortran-ordered"):
        comm.start_allreduce(wrap(grid.copy()), wrap(grid.T))
    # An axis of one element may have any stride.
    comm.allreduce(wrap(grid[::7]))
    assert_equal(grid[:, 0], [2, 1, 1, 1])


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
@ranks(2)
def test_a_read_only_array_serves_wherever_nothing_writes_to_it(comm, wrap):
    constant, output = wrap(read_only(np.ones(2))), np.zeros(2)
    with refused("the data is read-only"):
        comm.allreduce(constant)
    with refused("the output is read-only"):
        comm.allreduce(output, constant)
    with refused("the data is read-only"):
        comm.recv(constant, source=0)
    comm.allreduce(constant, output)
    comm.reduce(output if comm.rank == 0 else constant, root=0)
    assert_equal(output, [3, 3] if comm.rank == 0 else [2, 2])
    comm.broadcast(constant if comm.rank == 0 else output, root=0)
    assert comm.rank == 0 or list(output) == [1, 1]
    output[:] = 0
    comm.scatter(constant if comm.rank == 0 else output[1:], root=0)
    assert comm.rank == 0 or output[1] == 1


@ranks(2)
def test_what_would_be_misread_is_refused(comm):
    class Either(ctypes.Union):
        _fields_ = (("whole", ctypes.c_int64), ("real", ctypes.c_double))

    data, records = np.ones(8, "int32"), np.ones(4, [("a", "f8"), ("b", "f8")])
    for bad, words in [
        (np.ones(4, ">f4"), "byte-swapped"),
        (OnlyDLPack(np.ones(4, ">f4")), "byte order"),
        (np.ones(4, [("a", "i1"), ("b", ">i4")]), "byte-swapped"),
        (records[["a"]], "view of some fields"),
        (memoryview(records[["a"]]), "view of some fields"),
        (np.zeros(64, "u1").view(records.dtype)[["a"]], "view of some fields"),
        (records.view([("pair", "f8", 2)]), "sum is not defined"),
        (np.ones(4, np.dtype("f8,u1", align=True)), "sum is not defined"),
        (np.array([None]), "Python objects"),
        (np.zeros(4, "datetime64[s]"), "cannot be exported"),
        (np.zeros(17, "uint8")[1:].view("float32"), "not aligned"),
        (np.ones(4, "longdouble"), "sum is not defined"),
        (Either(), "sum is not defined"),
        ([1.0], "is a list, not an array"),
        (None, "the input is None"),
        (Raw(data.ctypes.data, 8, flags=READ_ONLY), "read-only"),
        (Raw(data.ctypes.data, 8, flags=IS_COPIED), "exported as a copy"),
        (Raw(data.ctypes.data, 8, major=2), "DLPack 2"),
        (Raw(data.ctypes.data, 8, bits=4), "4 bits"),
        (Raw(data.ctypes.data, -1), "impossible shape"),
        (Raw(None, 8), "no memory"),
    ]:
        with refused(words):
            comm.allreduce(bad)
    with refused("DLPack type 10", ibcomm.UnsupportedError):
        comm.allreduce(Raw(data.ctypes.data, 8, device=ROCM))
    comm.allreduce(Raw(data.ctypes.data, 2, byte_offset=20))
    assert_equal(data, [1, 1, 1, 1, 1, 2, 2, 1])


@ranks(2)
def test_bad_arguments_are_refused_and_leave_the_communicator_usable(comm):
    data = np.ones(4, "int32")
    for call, words in [
        (lambda: comm.allreduce(data, np.ones(4, "float32")), "int32.*but the output is float32"),
        (lambda: comm.allreduce(data, np.ones(5, "int32")), "has 5 elements"),
        (lambda: comm.allreduce(data[:3], data[1:]), "overlap"),
        (lambda: comm.allreduce(data, op="total"), "total"),
        (lambda: comm.allreduce(data, op=sum), "the op must be a name"),
        (lambda: comm.allreduce(data, op="avg"), "avg"),
        (lambda: comm.allreduce(np.ones(1, "complex64"), op="prod"), "prod.*complex64"),
        (lambda: comm.broadcast(data, root=2), "no rank 2"),
        (lambda: comm.broadcast(data, root=-1), "root"),
        (lambda: comm.allgather(data, counts=[1, -1]), "count"),
        (lambda: comm.allgather(data, counts=4), "counts"),
        (lambda: comm.allgather(data, counts=[1, 1, 2]), "counts"),
        (lambda: comm.allgather(data, counts=[1 << 63, 1 << 63]), "more than any memory"),
        (lambda: comm.alltoall(data, data.copy(), send_counts=[2, 2]), "go together"),
        (lambda: comm.alltoall(data, send_counts=[2, 2], recv_counts=[2, 2]), "in place"),
        (lambda: comm.sendrecv(data, data, dest=0, source=0), "into what it sends"),
        (lambda: comm.send(data, dest=2), "2"),
        (lambda: comm.send(data, dest=0, tag=1 << 32), "the tag"),
        (lambda: comm.split(-1), "the color"),
    ]:
        with refused(words):
            call()
    comm.allreduce(data, op="SUM")
    assert_equal(data, [2] * 4)


@ranks(2)
def test_a_refused_call_still_counts(comm):
    if comm.rank == 0:
        with refused("strided"):
            comm.allreduce(np.ones(8)[::2])
    with pytest.raises(ibcomm.MismatchError):
        comm.allreduce(np.ones(4))
