"""The keyword arguments of `Communicator.from_env`."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TypedDict


class Settings(TypedDict, total=False):
    transport: str | Sequence[str] | None
    interface: str | Sequence[str] | None
    hca: str | Sequence[str] | None
    gid_index: int | None
    traffic_class: int | None
    service_level: int | None
    algorithm: str | None
    chunk_size: int | str | None
    reproducible: bool | None
    pool_pre_alloc: int | str | None
    pool_limit: int | str | None
    gpu_work_memory: int | str | None
    gpu_streams: int | None
    gpu_ipc: bool | None
    timeout: float | timedelta | str | None
    liveness: float | timedelta | str | None
    trace_file: str | os.PathLike[str] | None


def as_text(settings: Mapping[str, object]) -> list[tuple[str, str]]:
    """Each setting as its variable would have it. None or "" leaves it to the variable."""
    for name in settings:
        if name not in Settings.__annotations__:
            known = ", ".join(Settings.__annotations__)
            raise TypeError(f"there is no setting {name!r}; there are {known}")
    texts = [(name, _text(value)) for name, value in settings.items() if value is not None]
    return [(name, text) for name, text in texts if text.strip()]


def _text(value: object) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return "none" if value == float("inf") else f"{value:.6f}".rstrip("0").rstrip(".")
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(map(str, value))
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
