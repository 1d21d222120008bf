"""A rank's end of a job: making it, and ending it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, Unpack, final

from ._calls import Calls
from ._errors import InvalidArgumentError
from ._exit import release_at_exit
from ._native import Engine
from ._settings import Settings, as_text

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


@final
class Communicator(Calls):
    """One rank's end of a job.

    All ranks make the same collective calls in the same order. A call that is refused for its
    arguments still counts as one. After any other error, every later call raises that same error,
    until `shrink` makes a new communicator.

    A `with` block closes it. If the block raises, the other ranks' calls fail with that reason.
    """

    __slots__ = ("__weakref__",)

    def __init__(self) -> None:
        raise TypeError("make a communicator with Communicator.from_env()")

    @classmethod
    def _around(cls, engine: Engine) -> Self:
        made = cls.__new__(cls)
        made._engine = release_at_exit(engine)
        return made

    @classmethod
    def from_env(cls, **settings: Unpack[Settings]) -> Self:
        """Joins the job that the launcher's variables describe, or makes a world of one.

        Each setting wins over its `IBCOMM_*` variable. Times are in seconds.
        """
        return cls._around(Engine(as_text(settings)))

    @property
    def rank(self) -> int:
        """This rank's place in the job."""
        return self._engine.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._engine.size

    @property
    def local_rank(self) -> int:
        """This rank's place among the ranks on its host."""
        return self._engine.local_rank

    def link_to(self, peer: int) -> str | None:
        """The kind of link to `peer`, if that is another rank: "shm", "verbs" or "tcp"."""
        return self._engine.link_to(peer)

    def alloc(
        self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike
    ) -> NDArray[Any]:
        """A zeroed array that peers and network adapters can read without a copy.

        Any view of it is recognised by its address. It may outlive the communicator.
        """
        import numpy

        try:
            axes = shape if isinstance(shape, Iterable) else [shape]
            lengths, dtype = tuple(map(operator.index, axes)), numpy.dtype(dtype)
            if dtype.hasobject or min(lengths, default=0) < 0:
                raise ValueError("the pool holds plain data, and a length is not negative")
            memory: Any = self._engine.alloc(math.prod(lengths) * dtype.itemsize)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgumentError(f"cannot allocate {shape} of {dtype}: {error}") from None
        return numpy.ndarray(lengths, dtype, memory)

    def split(self, color: int, key: int = 0) -> Self:
        """A collective that makes one communicator for each `color`, ordered by `key` and rank."""
        return self._around(self._engine.split(color, key))

    def duplicate(self) -> Self:
        """A `split` that keeps all ranks, in their order."""
        return self.split(0)

    def abort(self, reason: object = None) -> None:
        """Fails this communicator on every rank, from any thread. It returns at once."""
        self._engine.abort(None if reason is None else str(reason))

    def shrink(self) -> tuple[Self, list[int]]:
        """After a failure, makes a communicator of the ranks that call this too, and closes this.

        It also returns their ranks here, in the order of their new ones.
        """
        engine, survivors = self._engine.shrink()
        return self._around(engine), survivors

    def close(self) -> None:
        """Waits for outstanding calls and for all ranks to close. A second close does nothing."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.close()
        else:
            self.abort(repr(error))
            self._engine.release()

    def __repr__(self) -> str:
        return f"<ibcomm.Communicator: rank {self.rank} of {self.size}>"
