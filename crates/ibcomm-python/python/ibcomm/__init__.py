"""Fast collective communication on NumPy arrays and anything with DLPack.

    with ibcomm.Communicator.from_env() as comm:
        gradients = comm.alloc(1 << 20, "float32")
        comm.allreduce(gradients, op="avg")

With PyTorch, `torch.distributed.init_process_group("ibcomm")` needs no import.
"""

from ._calls import Op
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
from ._settings import Settings

__version__: str = _VERSION

__all__ = [
    "Communicator",
    "DeviceError",
    "Error",
    "InvalidArgumentError",
    "MismatchError",
    "Op",
    "PeerError",
    "Request",
    "Settings",
    "TransportError",
    "UnsupportedError",
]

for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
