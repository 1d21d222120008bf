"""The process group: its life, and what PyTorch asks about it."""

from __future__ import annotations

import atexit
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from .._exit import release_all, release_at_exit
from .._native import Engine
from .._settings import as_text
from ._collectives import Collectives
from ._store import StoreBootstrap

_GROUPS: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


@atexit.register
def _shut_down_all() -> None:
    """A thread that is still inside PyTorch when Python ends would abort the process."""
    release_all()
    for group in list(_GROUPS):
        group.shutdown()


class _Abilities:
    """Stands in for a C++ backend, where PyTorch asks what that can do."""

    supports_splitting = supports_coalescing = supports_shrinking = False
    supports_time_estimate = False

    def name(self) -> str:
        return "ibcomm"

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


class ProcessGroup(Collectives):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        # PyTorch's default is ibcomm's too, and leaves the choice to IBCOMM_TIMEOUT.
        is_default = timeout == dist.constants.default_pg_timeout
        settings = as_text({"timeout": None if is_default else timeout})
        super().__init__(release_at_exit(Engine(settings, StoreBootstrap(store, rank, size))))
        self._store, self._name = store, ""
        _GROUPS.add(self)

    def shutdown(self) -> None:
        # No close: that would wait for ranks that may be waiting for this one in another group.
        if self._engine.release():
            self._completer.stop()

    def abort(self) -> None:
        self._engine.abort(None)
        self.shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("an ibcomm group keeps the timeout that it was made with", stacklevel=3)

    def getBackendName(self) -> str:
        return "ibcomm"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> _Abilities:
        return _Abilities()
