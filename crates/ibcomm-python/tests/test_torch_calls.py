"""torch.distributed's calls."""

import gc
import weakref
from datetime import timedelta

import ibcomm
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from job import await_that, refused
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor
from torch_job import torch_ranks

both_forms = pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])


def caller(async_op):
    def call(function, *arguments, **rest):
        work = function(*arguments, **rest, async_op=async_op)
        assert work.wait() and work.is_completed() and work.is_success() if async_op else not work

    return call


def strided(values):
    return torch.stack([torch.tensor(values)] * 2, dim=-1)[..., 0]


def parameter(values):
    return torch.nn.Parameter(torch.tensor(values))


def negated(values):
    return torch._neg_view(-torch.tensor(values))


def of_inference(values):
    with torch.inference_mode():
        return strided(values)


@both_forms
@torch_ranks(3)
def test_collectives_on_every_kind_of_tensor(rank, async_op):
    call, own, is_root = caller(async_op), float(rank), rank == 1
    for make in (torch.tensor, strided, parameter, negated, of_inference):
        data = make([own, 1.0])
        call(dist.all_reduce, data)
        assert data.tolist() == [3, 3], make
        call(dist.reduce, data, 1, ReduceOp.PRODUCT)
        assert data.tolist() == ([27, 27] if is_root else [3, 3])
        call(dist.broadcast, data, 1)
        assert data.tolist() == [27, 27]

        parts = [make([0.0, 0.0]) for _ in range(3)]
        call(dist.gather, make([own, 7.0]), parts if is_root else None, 1)
        assert not is_root or [it.tolist() for it in parts] == [[0, 7], [1, 7], [2, 7]]
        call(dist.scatter, data, parts if is_root else None, 1)
        assert data.tolist() == [rank, 7]
        call(dist.all_gather, parts, data)
        assert [it.tolist() for it in parts] == [[0, 7], [1, 7], [2, 7]]
        call(dist.reduce_scatter, data, parts)
        assert data.tolist() == [3 * rank, 21]
        received = [make([0.0, 0.0]) for _ in range(3)]
        call(dist.all_to_all, received, parts)
        assert [it.tolist() for it in received] == [[rank, 7]] * 3

        whole, swapped = make([0.0] * 6), make([0.0] * 6)
        call(dist.all_gather_into_tensor, whole, make([own, 1.0]))
        assert whole.tolist() == [0, 1, 1, 1, 2, 1]
        call(dist.reduce_scatter_tensor, data, whole, ReduceOp.AVG)
        assert data.tolist() == [rank, 1]
        call(dist.all_to_all_single, swapped, whole)
        assert swapped.tolist() == [rank, 1] * 3
    call(dist.barrier)


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this PyTorch has no gather_single")
@both_forms
@torch_ranks(3)
def test_gather_single(rank, async_op):
    whole = torch.zeros(3) if rank == 2 else None
    caller(async_op)(dist.gather_single, torch.tensor([rank + 1.0]), whole, 2)
    assert whole is None or whole.tolist() == [1, 2, 3]


@both_forms
@torch_ranks(3)
def test_uneven_parts_and_parts_in_place(rank, async_op):
    call = caller(async_op)
    parts = [torch.zeros(length) for length in range(3)]
    call(dist.all_gather, parts, torch.full([rank], rank + 0.5))
    assert [it.tolist() for it in parts] == [[], [1.5], [2.5, 2.5]]
    mine = torch.zeros(rank)
    call(dist.reduce_scatter, mine, parts)
    assert mine.tolist() == [3 * rank + 1.5] * rank
    rows = torch.zeros(3 * rank, 2)
    call(dist.all_to_all_single, rows, torch.full([3, 2], rank + 0.0), [rank] * 3, [0, 1, 2])
    assert rows[:, 1].tolist() == [0] * rank + [1] * rank + [2] * rank

    whole = torch.full([3], rank + 1.0)
    call(dist.all_gather_into_tensor, whole, whole[rank : rank + 1])
    assert whole.tolist() == [1, 2, 3]
    call(dist.reduce_scatter_tensor, whole[rank : rank + 1], whole)
    assert whole.tolist() == [value * (3 if value == rank + 1 else 1) for value in (1, 2, 3)]


@torch_ranks(2)
def test_every_dtype_and_operation(rank):
    ordered = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
    bitwise = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
    mean = {"AVG": lambda one, other: (one + other) / 2}
    kinds = [
        ("bool uint8 int8 int16 int32 int64", ordered | bitwise),
        ("float16 bfloat16 float32 float64", ordered | mean),
        ("complex64 complex128", {"SUM": torch.add} | mean),
    ]
    numbers = torch.randint(-2, 3, (2, 100), generator=torch.Generator().manual_seed(0))
    for names, operations in kinds:
        for inputs in [numbers.to(getattr(torch, name)) for name in names.split()]:
            for op, function in operations.items():
                data = inputs[rank].clone()
                dist.all_reduce(data, getattr(ReduceOp, op))
                assert data.view(torch.uint8).equal(function(*inputs).view(torch.uint8)), (op, data)

    data = torch.full([2], rank + 1.0)
    dist.all_reduce(data, dist._make_nccl_premul_sum(0.5))
    assert data.tolist() == [1.5, 1.5]
    tiny = torch.tensor([rank + 0.5]).to(torch.float8_e4m3fn)
    dist.broadcast(tiny, 1)
    assert tiny.float().item() == 1.5


@both_forms
@torch_ranks(3)
def test_sparse_sum(rank, async_op):
    dense = [torch.tensor([[0, 0], [1, 2], [0, other]]) * other for other in range(3)]
    for sparse_axes in (1, 2):
        data = dense[rank].to_sparse(sparse_axes)
        caller(async_op)(dist.all_reduce, data)
        assert data.to_dense().equal(sum(dense))


@torch_ranks(2)
def test_refusals_name_the_cause_and_leave_the_group_usable(rank):
    data = torch.ones(4)
    for call, words in [
        (lambda: dist.all_reduce(data.to_sparse(), ReduceOp.MAX), "can only be summed"),
        (lambda: dist.broadcast(data.to_sparse(), 0), "torch.sparse_coo, not dense"),
        (lambda: dist.all_reduce(data.to("meta")), "meta"),
        (lambda: dist.all_reduce(data.int(), ReduceOp.AVG), "avg"),
        (lambda: dist.all_reduce(data.to(torch.float8_e5m2), async_op=True), "sum is not defined"),
        (lambda: dist.all_gather([data.clone()] * 3, data), "3 tensors for 2 ranks"),
        (lambda: dist.all_gather_into_tensor(torch.ones(9), data), "9 elements"),
        (lambda: dist.all_gather_into_tensor(torch.ones(8).int(), data), "int32"),
        (lambda: dist.all_to_all_single(torch.ones(5), torch.ones(5)), "5 elements"),
    ]:
        with refused(words):
            call()
    with refused("give `src`", ibcomm.UnsupportedError):
        dist.recv(data)
    with pytest.warns(match="keeps the timeout"):
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
    dist.all_reduce(data)
    assert data.tolist() == [2] * 4


@torch_ranks(2)
def test_the_communicator_takes_tensors_as_they_are_or_refuses_them(rank):
    with ibcomm.Communicator.from_env() as comm:
        for dtype in (torch.bfloat16, torch.complex64):
            data = torch.ones(4, dtype=dtype)
            comm.allreduce(data[2:])
            assert data.tolist() == [1, 1, 2, 2]
        pooled = torch.from_numpy(comm.alloc(3, "float32"))
        comm.allreduce(np.ones(3, "float32"), pooled)
        assert pooled.tolist() == [2] * 3

        freed = torch.ones(8)
        view = freed[4:]
        freed.untyped_storage().resize_(0)
        for bad, words in [
            (strided([1.0, 2.0]), "strided"),
            (torch.ones(1).expand(4), "strided"),
            (torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last), "strided"),
            (negated([1.0]), "resolve_neg"),
            (data.conj(), "conj"),
            (freed, "no memory"),
            (view, "no memory"),
            (distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,))), "no memory"),
        ]:
            with refused(words):
                comm.allreduce(bad)


@torch_ranks(3)
def test_objects(rank):
    mine = {"rank": rank, "padding": "x" * 40_000 * rank}
    everyone = [None] * 3
    dist.all_gather_object(everyone, mine)
    assert [len(it["padding"]) for it in everyone] == [0, 40_000, 80_000]
    gathered = [None] * 3 if rank == 1 else None
    dist.gather_object(mine, gathered, 1)
    assert gathered in (None, everyone)
    box = [None]
    dist.scatter_object_list(box, gathered, 1)
    assert box == [mine]
    dist.broadcast_object_list(box, 2)
    assert box == [everyone[2]]
    if rank == 1:
        dist.send_object_list(["hello"], 0)
    elif rank == 0:
        assert dist.recv_object_list(box, 1) == 1 and box == ["hello"]


@torch_ranks(3)
def test_messages(rank):
    left, right = (rank - 1) % 3, (rank + 1) % 3
    for tag in (1, 2):
        dist.send(torch.tensor([rank, tag]), right, tag=tag)
    for tag in (2, 1):
        data = strided([0, 0])
        assert dist.recv(data, left, tag=tag) == left and data.tolist() == [left, tag]

    sent, received = torch.full([1 << 18], rank), torch.empty(1 << 18, dtype=torch.int64)
    ring = [dist.P2POp(dist.isend, sent, right), dist.P2POp(dist.irecv, received, left)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert (received == left).all()


@torch_ranks(2)
def test_work_goes_on_in_the_background(rank):
    data, turn = torch.ones(1 << 18), torch.zeros(1)
    if rank == 1:
        dist.recv(turn, 0)
    work = dist.all_reduce(data, async_op=True)
    doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    if rank == 0:
        assert not work.is_completed() and not doubled.done()
        with refused("has not ended", ibcomm.PeerError):
            work.wait(timedelta(milliseconds=10))
        dist.send(turn, 1)
    assert (doubled.wait() == 4).all() and work.result()[0] is data


@torch_ranks(2)
def test_a_callback_may_wait_for_other_futures(rank):
    turn = torch.zeros(1)
    if rank == 1:
        dist.recv(turn, 0)
    first, later = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
    chained = first.then(lambda _: later.wait()[0].item())
    if rank == 0:
        dist.send(turn, 1)
    assert chained.wait() == 2


@torch_ranks(2)
def test_a_callback_that_receives_does_not_block(rank):
    def callback(_):
        receipt = dist.irecv(torch.zeros(1), 1, tag=1).get_future()
        dist.send(torch.ones(1), 1, tag=1)
        return receipt.wait()[0].item()

    turn = torch.zeros(1)
    if rank == 0:
        chained = dist.irecv(torch.zeros(1), 1).get_future().then(callback)
        dist.send(turn, 1)
        assert chained.wait() == 1
    else:
        for tag in (0, 1):
            dist.recv(turn, 0, tag=tag)
            dist.send(turn, 0, tag=tag)


@torch_ranks(2)
def test_calls_that_share_an_output_deliver_in_their_order(rank):
    parts = [torch.zeros(1 << 16) for _ in range(2)]
    inputs = [torch.full([1 << 16], float(turn)) for turn in range(20)]
    works = [dist.all_gather(parts, data, async_op=True) for data in inputs]
    assert all(work.wait() for work in reversed(works))
    assert torch.cat(parts).unique().tolist() == [19]


@torch_ranks(2)
def test_an_output_that_cannot_be_written_fails_only_its_own_call(rank):
    parts, data = [torch.zeros(2), torch.zeros(2)], torch.ones(2)
    bad = dist.all_gather([torch.zeros(1).expand(2)] * 2, data, async_op=True)
    assert dist.all_gather(parts, data, async_op=True).wait() and torch.cat(parts).all()
    with refused("single memory location", RuntimeError):
        bad.wait()
    dist.barrier()


@torch_ranks(2)
def test_a_barrier_follows_work_that_nobody_waits_for(rank):
    parts = [torch.zeros(1 << 16) for _ in range(2)]
    dist.all_gather(parts, torch.full([1 << 16], rank + 1.0), async_op=True)
    dist.barrier()
    assert [set(part.tolist()) for part in parts] == [{1}, {2}]


@torch_ranks(2)
def test_ended_work_keeps_no_tensor_even_without_the_collector(rank):
    gc.disable()
    for make in (torch.tensor, strided):
        data = make([1.0, 2.0])
        tensor, work = weakref.ref(data), dist.all_reduce(data, async_op=True)
        work.get_future().wait()
        del data, work
        await_that(lambda tensor=tensor: tensor() is None)


@torch_ranks(2)
def test_a_batch_and_its_parts_all_get_their_futures(rank):
    group, data = dist.group.WORLD, strided([1.0, 2.0])
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    group._start_coalescing(data.device)
    part = group.allreduce([data])
    futures = [part.get_future(), group._end_coalescing(data.device).get_future()]
    if rank == 0:
        dist.send(torch.ones(1), 1)
    await_that(lambda: all(future.done() for future in futures))
    assert data.tolist() == [2, 4]


@torch_ranks(4)
def test_new_groups(rank):
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3], [1, 2, 3], [0])]
    for group, total in zip(groups, [2, 4, 6, 0], strict=True):
        if dist.get_rank(group) >= 0:
            data = torch.tensor([rank])
            dist.all_reduce(data, group=group)
            assert data.item() == total and dist.get_backend(group) == "ibcomm"
            dist.broadcast(data.fill_(rank), last := dist.get_process_group_ranks(group)[-1], group)
            assert data.item() == last
            dist.destroy_process_group(group)
    dist.barrier()


@torch_ranks(2)
def test_functional_and_coalesced_calls(rank):
    world, data = dist.group.WORLD, torch.tensor([1.0, 2.0]) + rank
    assert functional.all_reduce(data, "sum", world).tolist() == [3, 5]
    assert functional.all_gather_tensor(data, 0, world).tolist() == [1, 2, 2, 3]
    assert functional.reduce_scatter_tensor(data, "max", 0, world).tolist() == [2 + rank]
    assert functional.all_to_all_single(data, None, None, world).tolist() == [1 + rank, 2 + rank]

    tensors = [torch.ones(2), strided([1.0, 2.0])]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert [tensor.tolist() for tensor in tensors] == [[2, 2], [2, 4]]
