"""The order in which copied results arrive."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from .._native import Request


class Deliveries:
    """Collectives' results that pass through a copy. They arrive in the order of the calls, which
    may share an output."""

    def __init__(self) -> None:
        self._adding, self._delivering = threading.Lock(), threading.RLock()
        self._keys = itertools.count()
        self._pending: deque[tuple[int, list[Request], Callable[[], None]]] = deque()

    def add(self, requests: list[Request], deliver: Callable[[], None]) -> Callable[[], None]:
        """Returns what makes this delivery, after those before it."""
        with self._adding:
            key = next(self._keys)
            self._pending.append((key, requests, deliver))
        return partial(self._through, key)

    def so_far(self) -> Callable[[], None]:
        """Returns what makes all that have been added."""
        return partial(self._through, next(self._keys))

    def _through(self, last: int) -> None:
        with self._delivering:
            while self._pending and self._pending[0][0] <= last:
                _, requests, deliver = self._pending[0]
                for request in requests:
                    request.wait()
                deliver()
                self._pending.popleft()
