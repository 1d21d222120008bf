"""Every call, on NumPy arrays."""

import gc
import inspect
import resource
import threading
import weakref

import ibcomm
import numpy as np
import pytest
from job import FORKS, PATIENCE, await_that, fork, ranks, refused
from numpy.testing import assert_array_equal as assert_equal

both_forms = pytest.mark.parametrize("form", ["blocking", "started"])
COUNTS = [3, 0, 5]


def caller(comm, form):
    if form == "blocking":
        return lambda name, *arrays, **rest: getattr(comm, name)(*arrays, **rest)
    return lambda name, *arrays, **rest: getattr(comm, f"start_{name}")(*arrays, **rest).wait()


def of_rank(rank, length, dtype="int32"):
    return (np.arange(length) % 5 + rank + 1).astype(dtype)


def total(length):
    return sum(of_rank(rank, length) for rank in range(3))


@both_forms
@ranks(3)
def test_reductions(comm, form):
    call = caller(comm, form)
    for length in (0, 1, 7, 300_001):
        data, output = of_rank(comm.rank, length), np.zeros(length, "int32")
        call("allreduce", data, output)
        assert_equal(output, total(length))
        call("reduce", data, output if comm.rank == 1 else None, op="min", root=1)
        assert_equal(output, of_rank(0, length) if comm.rank == 1 else total(length))
        call("reduce", data, root=2)
        assert_equal(data, total(length) if comm.rank == 2 else of_rank(comm.rank, length))
        call("allreduce", data, op="max")
        assert_equal(data, total(length))


@both_forms
@pytest.mark.parametrize("counts", [None, COUNTS], ids=["even", "uneven"])
@ranks(3)
def test_calls_with_parts(comm, form, counts):
    call, lengths = caller(comm, form), counts or [4, 4, 4]
    length, is_root = sum(lengths), comm.rank == 2
    mine = slice(sum(lengths[: comm.rank]), sum(lengths[: comm.rank + 1]))
    whole = np.arange(length, dtype="int32")

    part = np.zeros(lengths[comm.rank], "int32")
    call("reduce_scatter", of_rank(comm.rank, length), part, counts=counts)
    assert_equal(part, total(length)[mine])
    data = of_rank(comm.rank, length)
    call("reduce_scatter", data, counts=counts)
    assert_equal(data[mine], total(length)[mine])

    call("scatter", whole if is_root else None, part, root=2, counts=counts)
    assert_equal(part, whole[mine])
    data = whole.copy() if is_root else np.zeros_like(part)
    call("scatter", data, root=2, counts=counts)
    assert_equal(data, whole if is_root else whole[mine])

    output = np.zeros_like(whole)
    call("gather", part, output if is_root else None, root=2, counts=counts)
    assert_equal(output, whole * is_root)
    call("allgather", part, output, counts=counts)
    assert_equal(output, whole)
    data = np.zeros_like(whole)
    data[mine] = part
    call("allgather", data, counts=counts)
    assert_equal(data, whole)


@both_forms
@ranks(3)
def test_broadcast_alltoall_and_barrier(comm, form):
    call, rank = caller(comm, form), comm.rank
    data = of_rank(rank, 12).reshape(3, 4)
    call("broadcast", data, root=1)
    assert_equal(data.ravel(), of_rank(1, 12))

    data = np.arange(3) + 10 * rank
    call("alltoall", data)
    assert_equal(data, [rank, 10 + rank, 20 + rank])
    output = np.zeros(3 * rank, "int64")
    call("alltoall", np.full(3, rank), output, send_counts=range(3), recv_counts=np.full(3, rank))
    assert_equal(output, np.repeat([0, 1, 2], rank))
    call("barrier")


@both_forms
@ranks(3)
def test_messages(comm, form):
    call, left, right = caller(comm, form), (comm.rank - 1) % 3, (comm.rank + 1) % 3
    output = np.zeros(100_000, "int32")
    call("sendrecv", of_rank(comm.rank, 100_000), output, dest=right, source=left)
    assert_equal(output, of_rank(left, 100_000))

    call("send", b"first", dest=right, tag=1)
    call("send", b"other", dest=right, tag=2)
    text = bytearray(5)
    for tag, expected in [(2, b"other"), (1, b"first")]:
        call("recv", text, source=left, tag=tag)
        assert text == expected


@ranks(3)
def test_every_type_and_operation(comm):
    ordered = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    bitwise = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    cases = [(f"{sign}{size}", ordered | bitwise) for sign in "iu" for size in (1, 2, 4, 8)]
    cases += [(f"f{size}", ordered) for size in (2, 4, 8)]
    cases += [("bool", ordered | bitwise), ("c8", {"sum": np.add}), ("c16", {"sum": np.add})]
    for dtype, operations in cases:
        numbers = np.random.default_rng(0).integers(-2, 3, (3, 200))
        inputs = (numbers * (1 + 2j) if dtype[0] == "c" else numbers).astype(dtype)
        for op, function in operations.items():
            output = np.empty_like(inputs[0])
            comm.allreduce(inputs[comm.rank], output, op=op)
            expected = function.reduce(inputs, dtype=dtype)
            assert_equal(output, expected, f"{op} of {dtype}")
            # A bool is 0 or 1, not just true.
            assert dtype != "bool" or output.tobytes() == expected.tobytes()
    data = np.array(comm.rank * 2.0)
    comm.allreduce(data, op="avg")
    assert data == 2


@ranks(3)
def test_counts_are_of_the_arrays_own_elements(comm):
    for dtype in ("complex64", "U3", [("id", "i2"), ("weight", "f8")]):
        whole = np.arange(8).astype(dtype)
        output, start = np.zeros_like(whole), sum(COUNTS[: comm.rank])
        comm.allgather(whole[start : start + COUNTS[comm.rank]], output, counts=COUNTS)
        assert_equal(output, whole)


@ranks(2)
def test_an_array_is_not_copied(comm):
    def peak_bytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    data = np.ones(128 << 20, "uint8")
    before = peak_bytes()
    comm.allreduce(data)
    assert peak_bytes() - before < data.nbytes // 2
    assert data.min() == data.max() == 2


@ranks(2, pool_limit="64M")
def test_pool_arrays_are_zeroed_and_outlive_the_communicator(comm):
    data = comm.alloc((1000, 300), "float32")
    assert (data.shape, data.dtype, data.any()) == ((1000, 300), np.float32, False)
    assert comm.alloc(0, "int8").shape == (0,)
    for _ in range(10):
        comm.alloc(20 << 20, "uint8")
    for shape, dtype in [(-1, "f4"), (1.5, "f4"), (1, object), (1, "nope"), (1 << 70, "f4")]:
        with refused("cannot allocate"):
            comm.alloc(shape, dtype)
    with refused("limit"):
        comm.alloc(65 << 20, "uint8")

    data += comm.rank + 1
    comm.allreduce(data[500:])
    comm.close()
    assert (data[:500] == comm.rank + 1).all() and (data[500:] == 3).all()


def test_a_dropped_request_keeps_its_array_until_the_end_and_no_longer():
    has_dropped = FORKS.Event()

    def body(rank):
        with ibcomm.Communicator.from_env() as comm:
            data = np.full(1 << 20, rank + 1)
            if rank == 0:
                array, request = weakref.ref(data), comm.start_allreduce(data)
                assert not request.test()
                del data, request
                gc.collect()
                assert array() is not None
                has_dropped.set()
                comm.barrier()
                await_that(lambda: comm.link_to(1) and array() is None)
            else:
                assert has_dropped.wait(PATIENCE)
                comm.allreduce(data)
                assert (data == 3).all()
                comm.barrier()

    fork(2, body)


@ranks(2)
def test_an_array_cannot_be_resized_until_its_request_has_ended(comm):
    data = bytearray(4)
    request = comm.start_recv(data, source=comm.rank)
    with pytest.raises(BufferError):
        data.clear()
    comm.send(b"abcd", dest=comm.rank)
    waiter = threading.Thread(target=request.wait)
    waiter.start()
    request.wait()
    waiter.join()
    assert request.test() and data == b"abcd"
    data.clear()


@ranks(4)
def test_groups(comm):
    assert (comm.local_rank, comm.link_to(comm.rank)) == (comm.rank, None)
    with comm.split(comm.rank % 2, key=3 - comm.rank) as half, comm.duplicate() as twin:
        assert (half.size, half.rank, twin.rank) == (2, 1 - comm.rank // 2, comm.rank)
        members = np.zeros(2, "int64")
        half.allgather(np.array([comm.rank]), members)
        assert_equal(members, [2 + comm.rank % 2, comm.rank % 2])


@ranks(2, transport=["TCP"], chunk_size="4 KiB", timeout=90.5, reproducible=True, hca=None)
def test_settings_are_keywords(comm):
    assert comm.link_to(1 - comm.rank) == "tcp"


def test_a_keyword_may_undo_its_variable_and_an_empty_one_does_not(monkeypatch):
    monkeypatch.setenv("IBCOMM_TRANSPORT", "smoke")
    ibcomm.Communicator.from_env(transport="Auto", timeout=" ").close()
    with refused("IBCOMM_TRANSPORT=.smoke"):
        ibcomm.Communicator.from_env(transport="")


def test_bad_settings_are_named(monkeypatch):
    for name, value in [("timeout", -1), ("transport", "smoke"), ("gid_index", 256)]:
        with refused(f"{name}=.{value}"):
            ibcomm.Communicator.from_env(**{name: value})
    with refused("no setting 'chunksize'.*chunk_size", TypeError):
        ibcomm.Communicator.from_env(chunksize=1)
    monkeypatch.setenv("IBCOMM_LOG", "loud")
    with refused("IBCOMM_LOG"):
        ibcomm.Communicator.from_env()


def test_every_setting_of_the_stubs_is_accepted(tmp_path):
    settings = {"transport": "shm, tcp", "interface": ["lo"], "hca": "^none", "algorithm": "auto"}
    settings |= {"gid_index": 0, "traffic_class": 0, "service_level": 0, "gpu_streams": 2}
    settings |= dict.fromkeys(["chunk_size", "pool_pre_alloc", "gpu_work_memory"], 1 << 20)
    settings |= {"pool_limit": "1G", "reproducible": False, "gpu_ipc": False}
    settings |= {"timeout": float("inf"), "liveness": "1m", "trace_file": tmp_path / "job"}
    assert set(settings) == set(inspect.get_annotations(ibcomm._settings.Settings))
    fork(1, lambda _: ibcomm.Communicator.from_env(**settings).close())
    assert (tmp_path / "job.0.json").exists()
