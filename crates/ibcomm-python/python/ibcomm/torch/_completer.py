"""Completing PyTorch's futures."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .._native import Endings, Request

_STOP = 0
_STOP_PERIOD = 0.0002
_MOST_FREE_THREADS = 2


class Completer:
    """Threads that act on the ends of calls. The library's own threads never take the GIL."""

    def __init__(self) -> None:
        self._endings = Endings()
        self._keys = itertools.count(_STOP + 1)
        self._actions: dict[int, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._threads: frozenset[threading.Thread] = frozenset()
        self._busy = self._free = 0
        self._add_thread()

    def after(self, requests: list[Request], action: Callable[[], None]) -> None:
        """Runs `action` once all have ended: at once if they have."""
        for place, request in enumerate(requests):
            if not request.test():
                key, rest = next(self._keys), requests[place + 1 :]
                self._actions[key] = partial(self.after, rest, action)
                request.watch(self._endings, key)
                return
        action()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._run, name="ibcomm-futures", daemon=True)
        thread.start()
        self._threads = frozenset(filter(threading.Thread.is_alive, self._threads)) | {thread}
        self._free += 1

    def _run(self) -> None:
        stays = True
        while stays:
            key = self._endings.next()
            stays = self._pass_stop_on() if key == _STOP else self._act(key)

    def _act(self, key: int) -> bool:
        with self._lock:
            self._busy, self._free = self._busy + 1, self._free - 1
            # A callback may wait for another future, so a thread must stay free to complete that.
            if self._free == 0:
                # Python starts no thread while it exits.
                with suppress(RuntimeError):
                    self._add_thread()
        try:
            self._actions.pop(key)()
        finally:
            with self._lock:
                self._busy -= 1
        with self._lock:
            stays = self._free < _MOST_FREE_THREADS
            self._free += stays
        return stays

    def _pass_stop_on(self) -> bool:
        with self._lock:
            # A callback that is still running may need one more ending.
            stays = self._busy > 0
            self._free -= not stays
        self._endings.post(_STOP)
        if stays:
            time.sleep(_STOP_PERIOD)
        return stays

    def stop(self) -> None:
        """Call it once all requests have ended."""
        if any(thread.is_alive() for thread in self._threads):
            self._endings.post(_STOP)
        while threading.current_thread() not in self._threads and (
            running := [thread for thread in self._threads if thread.is_alive()]
        ):
            running[0].join()
