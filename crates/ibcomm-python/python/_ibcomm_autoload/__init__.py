"""Tells PyTorch about the backend.

Every `import torch` runs this, so it loads nothing of ibcomm: a CUDA build must not break PyTorch on
a host with no driver.
"""

from datetime import timedelta
from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("ibcomm", _create, devices=["cpu", "cuda"])


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    from ibcomm.torch._group import ProcessGroup

    return ProcessGroup(store, rank, size, timeout)
