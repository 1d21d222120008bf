"""Fast collective communication on NumPy arrays and anything with DLPack.

    with ibcomm.Communicator.from_env() as comm:
        gradients = comm.alloc(1 << 20, "float32")
        comm.allreduce(gradients, op="avg")

With PyTorch, `torch.distributed.init_process_group("ibcomm")` needs no import.
"""

from ._communicator import Communicator
from ._errors import (
    DeviceError,
    Error,
    InvalidArgumentError,
    MismatchError,
    PeerError,
    TransportError,
    UnsupportedError,
)
from ._native import VERSION as _VERSION
from ._request import Request

__version__: str = _VERSION

__all__ = [
    "Communicator",
    "DeviceError",
    "Error",
    "InvalidArgumentError",
    "MismatchError",
    "PeerError",
    "Request",
    "TransportError",
    "UnsupportedError",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
