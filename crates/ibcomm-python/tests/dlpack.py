"""DLPack producers for what NumPy and PyTorch on a CPU do not export."""

import ctypes as c

CPU, CUDA, ROCM = 1, 2, 10
READ_ONLY, IS_COPIED = 1, 2


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class Versioned(c.Structure):
    _fields_ = (
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", c.c_void_p),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    )


Export = c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(c.c_void_p))
CurrentStream = c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.POINTER(c.c_void_p))


class Exchange(c.Structure):
    _fields_ = (
        ("version", c.c_uint32 * 2),
        ("previous", c.c_void_p),
        ("allocate", c.c_void_p),
        ("export", Export),
        ("import_", c.c_void_p),
        ("borrow", c.c_void_p),
        ("current_stream", CurrentStream),
    )


capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)


class Raw:
    """`length` int32 at `address`, which the test keeps, as it does this."""

    def __init__(self, address, length, device=CPU, major=1, flags=0, **fields):
        tensor = Tensor(address, (device, 0), 1, 0, 32, 1, c.pointer(c.c_int64(length)))
        for name, value in fields.items():
            setattr(tensor, name, value)
        self.managed = Versioned((major, 0), None, None, flags, tensor)

    def __dlpack_device__(self):
        return tuple(self.managed.tensor.device)

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        return capsule(c.addressof(self.managed), b"dltensor_versioned", None)


class OnlyDLPack:
    """An array without its buffer protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class BeforeVersions:
    """An array as DLPack 0.8 had it."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def with_current_stream(stream):
    """A type like `Raw` whose library has a current stream, and tells it as PyTorch does."""

    def export(array, result):
        result[0] = c.addressof(array.managed)
        return 0

    def current_stream(_kind, _index, result):
        result[0] = stream
        return 0

    class Exchanged(Raw):
        table = Exchange(
            (1, 3), export=Export(export), current_stream=CurrentStream(current_stream)
        )
        __dlpack_c_exchange_api__ = capsule(c.addressof(table), b"dlpack_exchange_api", None)
        __dlpack__ = None

    return Exchanged
