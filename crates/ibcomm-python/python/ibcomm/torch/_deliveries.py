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
        self._pending: deque[tuple[int, Callable[[], None]]] = deque()

    def add(self, requests: list[Request], deliver: Callable[[], None]) -> Callable[[], None]:
        """Returns what makes this delivery, after those before it."""
        errors: list[Exception] = []

        def attempt() -> None:
            try:
                for request in requests:
                    request.wait()
                deliver()
            except Exception as error:  # noqa: BLE001 - `finish` raises it.
                # It is this call's error, whichever call makes the attempt.
                errors.append(error)

        def finish() -> None:
            self._through(key)
            if errors:
                raise errors[0]

        with self._adding:
            key = next(self._keys)
            self._pending.append((key, attempt))
        return finish

    def so_far(self) -> Callable[[], None]:
        """Returns what makes all that have been added."""
        return partial(self._through, next(self._keys))

    def _through(self, last: int) -> None:
        with self._delivering:
            while self._pending and self._pending[0][0] <= last:
                self._pending[0][1]()
                self._pending.popleft()
