"""PyTorch's calls, as the library's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._errors import UnsupportedError, timed_out
from .._native import Engine
from ._completer import Completer
from ._deliveries import Deliveries
from ._sparse import sum_sparse
from ._staging import Outputs, is_plain, joined, readable
from ._work import Work, end_within

# A call's name and arguments, for the engine.
Call = tuple[str, *tuple[object, ...]]
Tensors = Sequence[Tensor]

# A tag that PyTorch's own, which are C ints, cannot reach.
_ROLL_CALL = 2**32 - 1
_PREMUL_SUM = dist.ReduceOp.PREMUL_SUM.value
_OPS = {
    dist.ReduceOp.SUM.value: "sum",
    dist.ReduceOp.AVG.value: "avg",
    dist.ReduceOp.PRODUCT.value: "prod",
    dist.ReduceOp.MIN.value: "min",
    dist.ReduceOp.MAX.value: "max",
    dist.ReduceOp.BAND.value: "and",
    dist.ReduceOp.BOR.value: "or",
    dist.ReduceOp.BXOR.value: "xor",
}


def _op_of(opts: Any) -> Any:
    """A method takes options, an operation in their place, or neither."""
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _code_of(op: Any) -> int:
    return int(getattr(op, "op", op))


def _contribution(tensor: Tensor, opts: Any) -> tuple[Tensor, str | None]:
    """What this rank adds to a reduction, and the library's name for the operation."""
    op = _op_of(opts)
    if (code := _code_of(op)) != _PREMUL_SUM:
        return readable(tensor), _OPS.get(code)
    _, factor = op.__getstate__()
    return readable((tensor.detach() * factor).to(tensor.dtype)), "sum"


def _counts(tensors: Tensors) -> list[int] | None:
    counts = [tensor.numel() for tensor in tensors]
    return counts if len(set(counts)) > 1 else None


class Collectives(dist.ProcessGroup):
    """Each method has the arguments of the C++ one. Where two names mean one, both are here."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.rank, engine.size)
        self._engine, self._completer = engine, Completer()
        self._deliveries = Deliveries()
        self._batch: list[Work] | None = None

    def _run(self, calls: list[Call], outputs: Outputs, opts: Any) -> Work:
        if not getattr(opts, "asyncOp", True):
            for call in calls:
                self._engine.call(*call)
            if outputs.copies:
                outputs.deliver()
            return self._ended(outputs.tensors)
        requests = [self._engine.start(*call) for call in calls]
        finish: Callable[[], None] | None = (
            outputs.deliver_for_any_stream if outputs.copies else None
        )
        if finish is not None and calls[0][0] != "recv":
            finish = self._deliveries.add(requests, finish)
        work = Work(requests, outputs.tensors, self._completer, finish)
        if finish is not None:
            # The results must arrive even if nobody waits.
            work.get_future()
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _ended(self, results: list[Tensor]) -> Work:
        return Work([], results, self._completer)

    def _only(self, name: str, items: Any) -> Any:
        if isinstance(items, Tensor):
            return items
        if len(items) != 1:
            self._engine.refuse(name, f"{name} takes one tensor a process, not {len(items)}")
        return items[0]

    def _one_a_rank(self, name: str, tensors: Tensors, count: int | None = None) -> Tensors:
        if len(tensors) != self._engine.size:
            self._engine.refuse(name, f"there are {len(tensors)} tensors for {self.size()} ranks")
        if count is not None and any(tensor.numel() != count for tensor in tensors):
            self._engine.refuse(name, f"each tensor of the list must have {count} elements")
        return tensors

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work | None:
        tensor = self._only("allreduce", tensors)
        code = _code_of(_op_of(opts))
        # What follows this shortcut would be most of the cost of a small reduction.
        if not getattr(opts, "asyncOp", True) and code != _PREMUL_SUM and is_plain(tensor):
            self._engine.call("allreduce", tensor, None, _OPS.get(code))
            return None
        if tensor.is_sparse:
            if _OPS.get(code) != "sum":
                self._engine.refuse("allreduce", "sparse tensors can only be summed")
            sum_sparse(self._engine, tensor)
            return self._ended([tensor])
        return self.allreduce_coalesced([tensor], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        outputs = Outputs()
        calls: list[Call] = []
        for tensor in tensors:
            data, op = _contribution(tensor, opts)
            calls.append(("allreduce", outputs.updated(tensor, data), None, op))
        return self._run(calls, outputs, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        outputs, tensor = Outputs(), self._only("reduce", tensors)
        data, op = _contribution(tensor, opts)
        outputs.updated(tensor, data if opts.rootRank == self._engine.rank else tensor)
        return self._run([("reduce", data, None, op, opts.rootRank)], outputs, opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> Work:
        outputs, tensor = Outputs(), self._only("broadcast", tensors)
        root = getattr(opts, "rootRank", opts)
        if root == self._engine.rank:
            data = readable(outputs.updated(tensor, tensor))
        else:
            data = outputs.written(tensor)
        return self._run([("broadcast", data, None, root)], outputs, opts)

    def allgather(self, lists: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Work:
        parts, tensor = self._only("allgather", lists), self._only("allgather", tensors)
        return self._allgather_lists([parts], [tensor], opts)

    def allgather_coalesced(
        self, lists: Sequence[Tensors], tensors: Tensors, opts: Any = None
    ) -> Work:
        if any(len(of_rank) != len(tensors) for of_rank in self._one_a_rank("allgather", lists)):
            self._engine.refuse("allgather", "each rank's list must have a tensor for each input")
        return self._allgather_lists(list(zip(*lists)), tensors, opts)

    def _allgather_lists(self, lists: Sequence[Tensors], tensors: Tensors, opts: Any) -> Work:
        outputs = Outputs()
        calls: list[Call] = []
        for parts, tensor in zip(lists, tensors):
            whole = outputs.parts(self._one_a_rank("allgather", parts))
            calls.append(("allgather", readable(tensor), whole, _counts(parts)))
        return self._run(calls, outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, wholes: Tensors, parts: Tensors, opts: Any = None
    ) -> Work:
        outputs, rank, size = Outputs(), self._engine.rank, self._engine.size
        calls: list[Call] = []
        for whole, part in zip(wholes, map(readable, parts), strict=True):
            # FSDP's input already lies in its place in the output.
            if (
                is_plain(whole)
                and part.data_ptr() == whole.data_ptr() + rank * part.nbytes
                and (whole.dtype, whole.nbytes) == (part.dtype, size * part.nbytes)
            ):
                calls.append(("allgather", outputs.updated(whole)))
            else:
                calls.append(("allgather", part, outputs.written(whole, part)))
        return self._run(calls, outputs, opts)

    def reduce_scatter(self, tensors: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Work:
        name, outputs = "reduce_scatter", Outputs()
        parts = self._one_a_rank(name, self._only(name, lists))
        whole, op = _contribution(joined(parts), opts)
        part = outputs.written(self._only(name, tensors))
        return self._run([(name, whole, part, op, _counts(parts))], outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, parts: Tensors, wholes: Tensors, opts: Any = None
    ) -> Work:
        outputs = Outputs()
        calls: list[Call] = []
        for part, whole in zip(parts, wholes, strict=True):
            data, op = _contribution(whole, opts)
            calls.append(("reduce_scatter", data, outputs.written(part, data), op))
        return self._run(calls, outputs, opts)

    def gather(self, lists: Sequence[Tensors], tensors: Tensors, opts: Any) -> Work:
        outputs, part, whole = Outputs(), readable(self._only("gather", tensors)), None
        if opts.rootRank == self._engine.rank:
            parts = self._one_a_rank("gather", self._only("gather", lists), part.numel())
            whole = outputs.parts(parts)
        return self._run([("gather", part, whole, opts.rootRank)], outputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        outputs, part = Outputs(), readable(input)
        whole = outputs.written(output, part) if opts.rootRank == self._engine.rank else None
        return self._run([("gather", part, whole, opts.rootRank)], outputs, opts)

    def scatter(self, tensors: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        outputs, whole = Outputs(), None
        part = outputs.written(self._only("scatter", tensors))
        if opts.rootRank == self._engine.rank:
            whole = joined(self._one_a_rank("scatter", self._only("scatter", lists), part.numel()))
        return self._run([("scatter", whole, part, opts.rootRank)], outputs, opts)

    def alltoall(self, received: Tensors, sent: Tensors, opts: Any = None) -> Work:
        outputs = Outputs()
        sends, receives = (
            [tensor.numel() for tensor in self._one_a_rank("alltoall", tensors)]
            for tensors in (sent, received)
        )
        call = ("alltoall", joined(sent), outputs.parts(received), sends, receives)
        return self._run([call], outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        outputs, size, data = Outputs(), self._engine.size, readable(input)

        # It always has counts, since one rank cannot know whether all parts are equal.
        def counts(tensor: Tensor, rows: Sequence[int]) -> list[int]:
            row = math.prod(tensor.shape[1:])
            return [count * row for count in rows or [len(tensor) // size] * size]

        sends, receives = counts(input, input_rows), counts(output, output_rows)
        call = ("alltoall", data, outputs.written(output, data), sends, receives)
        return self._run([call], outputs, opts)

    def barrier(self, opts: Any = None) -> Work:
        finish = self._deliveries.so_far()
        limit = getattr(opts, "timeout", opts)
        limit = limit if limit is not None and limit.total_seconds() > 0 else None
        is_blocking = not getattr(opts, "asyncOp", True)
        if is_blocking and limit is None:
            self._engine.call("barrier")
            finish()
            return self._ended([])
        work = Work([self._engine.start("barrier")], [], self._completer, finish)
        if is_blocking:
            work.wait(limit)
        return work

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Rank 0 names all ranks that have not come in time."""
        if self._engine.rank != 0:
            self._engine.call("send", b"", None, 0, _ROLL_CALL)
        else:
            start, others = self._engine.start, range(1, self._engine.size)
            answers = [start("recv", bytearray(), None, rank, _ROLL_CALL) for rank in others]
            end_within(answers, timeout)
            if late := [rank for rank, answer in zip(others, answers) if not answer.test()]:
                error = timed_out(late, f"did not reach monitored_barrier within {timeout}")
                self._engine.abort(str(error))
                raise error
        self.barrier().wait()

    def send(self, tensors: Tensors, dest: int, tag: int = 0) -> Work:
        outputs, tensor = Outputs(), self._only("send", tensors)
        data = readable(outputs.updated(tensor, tensor))
        return self._run([("send", data, None, dest, tag)], outputs, None)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        outputs = Outputs()
        data = outputs.written(self._only("recv", tensors))
        return self._run([("recv", data, None, source, tag)], outputs, None)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise UnsupportedError("ibcomm cannot receive from any rank: give `src`")

    def _start_coalescing(self, device: object) -> None:
        self._batch = []

    def _end_coalescing(self, device: object) -> Work:
        works, self._batch = self._batch or [], None

        def finish() -> None:
            for work in works:
                work.wait()

        requests = [request for work in works for request in work.requests]
        return Work(requests, [], self._completer, finish)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
