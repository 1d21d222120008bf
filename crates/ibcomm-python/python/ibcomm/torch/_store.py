"""Start-up through PyTorch's key-value store."""

import secrets
import time
from collections.abc import Callable

import torch.distributed as dist

from .._errors import timed_out

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02


class StoreBootstrap:
    """Gathers records under a random prefix of rank 0's.

    torchrun keeps one store through restarts, so any fixed key may hold a dead job's value. Each
    rank therefore asks for the prefix with a random name, which only a live rank 0 can answer to.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._store = store
        self._prefix = secrets.token_hex(16) if rank == 0 else None
        self._round = 0

    def allgather(self, record: bytes, seconds: float | None, /) -> list[bytes]:
        store, deadline = self._store, None if seconds is None else time.monotonic() + seconds
        if self._prefix is None:
            name = secrets.token_hex(16)
            store.set(f"ask/{self.rank}", name)
            _await(lambda: store.check([f"answer/{name}"]), deadline, lambda: [0])
            self._prefix = store.get(f"answer/{name}").decode()
        self._round += 1
        keys = [f"{self._prefix}/{self._round}/{rank}" for rank in range(self.size)]
        complete = f"{self._prefix}/{self._round}/complete"
        store.set(keys[self.rank], record)
        missing = list(range(self.size))

        def still_missing() -> list[int]:
            missing[:] = [rank for rank in missing if not store.check([keys[rank]])]
            return missing

        def admit() -> bool:
            for rank in still_missing():
                if self._round == 1 and store.check([f"ask/{rank}"]):
                    store.set(f"answer/{store.get(f'ask/{rank}').decode()}", self._prefix)
            return not missing

        if self.rank == 0:
            _await(admit, deadline, lambda: missing)
            store.set(complete, "")
        else:
            _await(lambda: store.check([complete]), deadline, lambda: still_missing() or [0])
        return list(store.multi_get(keys))


def _await(
    is_ready: Callable[[], bool], deadline: float | None, missing: Callable[[], list[int]]
) -> None:
    """Polls, since the store's own wait ignores Ctrl-C."""
    pause = _FIRST_PAUSE
    while not is_ready():
        if deadline is not None and time.monotonic() >= deadline:
            raise timed_out(missing(), "did not arrive in time at start-up")
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE)
