"""Calls that have been started, as PyTorch sees them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from .._errors import Error, make
from .._native import Request
from ._completer import Completer

_POLL_PERIOD = 0.0002


def end_within(requests: list[Request], limit: timedelta) -> bool:
    deadline = time.monotonic() + limit.total_seconds()
    while not all(request.test() for request in requests):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_PERIOD)
    return True


class Work(dist.Work):
    """Once `wait` has returned, the results are complete, for any stream."""

    def __init__(
        self,
        requests: list[Request],
        results: list[torch.Tensor],
        completer: Completer,
        finish: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.requests = requests
        self._results, self._completer, self._finish = results, completer, finish
        self._lock = threading.RLock()
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not end_within(self.requests, timeout):
            raise make("Timeout", f"the call has not ended within {timeout}, and goes on")
        for request in self.requests:
            request.wait()
        if self._finish is not None:
            with self._lock:
                if self._finish is not None:
                    self._finish()
                    self._finish = None
        return True

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        with self._lock:
            if self._future is not None:
                return self._future
            devices = {tensor.device for tensor in self._results if tensor.is_cuda}
            ended = torch.futures.Future(devices=list(devices))
            # C++ takes the exception of `set_exception` for a result, but not that of a callback.
            self._future = ended.then(lambda _: self.result())
        self._completer.after(self.requests, lambda: ended.set_result(None))
        return self._future

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def is_completed(self) -> bool:
        has_ended = all(request.test() for request in self.requests)
        if has_ended:
            self.exception()
        return has_ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            if all(request.test() for request in self.requests):
                self.wait()
        except Error as error:
            return error
        return None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize
