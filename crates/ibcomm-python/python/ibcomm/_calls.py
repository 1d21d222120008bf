"""The calls, each in its blocking and its non-blocking form."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsIndex, TypeAlias

from ._native import Engine
from ._request import Request

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

    class SupportsDLPack(Protocol):
        def __dlpack_device__(self) -> Any: ...

    Array: TypeAlias = SupportsDLPack | ReadableBuffer
    Counts: TypeAlias = Iterable[SupportsIndex] | None

Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"]


class Calls:
    """With no `output`, a call works in place. Parts are equal, unless `counts` gives each rank's
    number of elements.
    """

    __slots__ = ("_engine",)
    _engine: Engine

    def allreduce(self, input: Array, output: Array | None = None, *, op: Op = "sum") -> None:
        """Reduces all ranks' `input` element by element, into every rank's `output`."""
        self._engine.call("allreduce", input, output, op)

    def start_allreduce(
        self, input: Array, output: Array | None = None, *, op: Op = "sum"
    ) -> Request:
        """Starts `allreduce`."""
        return Request(self._engine.start("allreduce", input, output, op))

    def reduce(
        self, input: Array, output: Array | None = None, *, op: Op = "sum", root: int
    ) -> None:
        """Reduces all ranks' `input` into the `output` of rank `root`. Elsewhere nothing changes."""
        self._engine.call("reduce", input, output, op, root)

    def start_reduce(
        self, input: Array, output: Array | None = None, *, op: Op = "sum", root: int
    ) -> Request:
        """Starts `reduce`."""
        return Request(self._engine.start("reduce", input, output, op, root))

    def reduce_scatter(
        self, input: Array, output: Array | None = None, *, op: Op = "sum", counts: Counts = None
    ) -> None:
        """Reduces all ranks' `input`, which has a part for each rank, and gives each its part.

        In place, this rank's part gets the result, and the others become unspecified.
        """
        self._engine.call("reduce_scatter", input, output, op, counts)

    def start_reduce_scatter(
        self, input: Array, output: Array | None = None, *, op: Op = "sum", counts: Counts = None
    ) -> Request:
        """Starts `reduce_scatter`."""
        return Request(self._engine.start("reduce_scatter", input, output, op, counts))

    def broadcast(self, data: Array, *, root: int) -> None:
        """Copies `data` of rank `root` to `data` of every other rank."""
        self._engine.call("broadcast", data, None, root)

    def start_broadcast(self, data: Array, *, root: int) -> Request:
        """Starts `broadcast`."""
        return Request(self._engine.start("broadcast", data, None, root))

    def allgather(
        self, input: Array, output: Array | None = None, *, counts: Counts = None
    ) -> None:
        """Puts all ranks' `input`, in rank order, into every rank's `output`.

        In place, `input` holds all parts, with this rank's filled in.
        """
        self._engine.call("allgather", input, output, counts)

    def start_allgather(
        self, input: Array, output: Array | None = None, *, counts: Counts = None
    ) -> Request:
        """Starts `allgather`."""
        return Request(self._engine.start("allgather", input, output, counts))

    def alltoall(
        self,
        input: Array,
        output: Array | None = None,
        *,
        send_counts: Counts = None,
        recv_counts: Counts = None,
    ) -> None:
        """Sends part `r` of `input` to rank `r`, and receives part `r` of `output` from it.

        The counts are this rank's own. With them it cannot work in place.
        """
        self._engine.call("alltoall", input, output, send_counts, recv_counts)

    def start_alltoall(
        self,
        input: Array,
        output: Array | None = None,
        *,
        send_counts: Counts = None,
        recv_counts: Counts = None,
    ) -> Request:
        """Starts `alltoall`."""
        return Request(self._engine.start("alltoall", input, output, send_counts, recv_counts))

    def gather(
        self, input: Array, output: Array | None = None, *, root: int, counts: Counts = None
    ) -> None:
        """Puts all ranks' `input`, in rank order, into the `output` of rank `root`.

        Other ranks need no `output`. In place, the root's `input` holds all parts.
        """
        self._engine.call("gather", input, output, root, counts)

    def start_gather(
        self, input: Array, output: Array | None = None, *, root: int, counts: Counts = None
    ) -> Request:
        """Starts `gather`."""
        return Request(self._engine.start("gather", input, output, root, counts))

    def scatter(
        self, input: Array | None, output: Array | None = None, *, root: int, counts: Counts = None
    ) -> None:
        """Gives each rank its part of the `input` of rank `root`, which is None elsewhere.

        In place, `input` holds all parts on the root, and receives this rank's elsewhere.
        """
        self._engine.call("scatter", input, output, root, counts)

    def start_scatter(
        self, input: Array | None, output: Array | None = None, *, root: int, counts: Counts = None
    ) -> Request:
        """Starts `scatter`."""
        return Request(self._engine.start("scatter", input, output, root, counts))

    def barrier(self) -> None:
        """Returns once all ranks have come."""
        self._engine.call("barrier")

    def start_barrier(self) -> Request:
        """Starts `barrier`."""
        return Request(self._engine.start("barrier"))

    def send(self, data: Array, *, dest: int, tag: int = 0) -> None:
        """Sends `data` to rank `dest`. A message of over 32 KiB waits for its receive."""
        self._engine.call("send", data, None, dest, tag)

    def start_send(self, data: Array, *, dest: int, tag: int = 0) -> Request:
        """Starts `send`."""
        return Request(self._engine.start("send", data, None, dest, tag))

    def recv(self, data: Array, *, source: int, tag: int = 0) -> None:
        """Receives the next message with `tag` from rank `source`, of the same type and length."""
        self._engine.call("recv", data, None, source, tag)

    def start_recv(self, data: Array, *, source: int, tag: int = 0) -> Request:
        """Starts `recv`."""
        return Request(self._engine.start("recv", data, None, source, tag))

    def sendrecv(
        self, input: Array, output: Array, *, dest: int, source: int, tag: int = 0
    ) -> None:
        """Sends and receives at once, so that no ring of ranks can deadlock."""
        self._engine.call("sendrecv", input, output, dest, source, tag)

    def start_sendrecv(
        self, input: Array, output: Array, *, dest: int, source: int, tag: int = 0
    ) -> Request:
        """Starts `sendrecv`."""
        return Request(self._engine.start("sendrecv", input, output, dest, source, tag))
