"""The exceptions."""


class Error(RuntimeError):
    """A call failed. The text names the ranks and values involved."""

    kind: str
    """The name of Rust's `ErrorKind`, such as "PeerFailed"."""
    rank: int | None = None
    """The rank that died, aborted, closed or was late, where the error is about one."""
    code: int
    """The exit code for this error."""


class InvalidArgumentError(Error, ValueError):
    """An argument or a setting was refused. The communicator stays usable."""

    kind, code = "InvalidArgument", 1


class MismatchError(Error):
    """Ranks made different calls, or have different settings."""

    kind, code = "Mismatch", 1


class TransportError(Error):
    """A link failed, or the system refused a resource."""

    kind, code = "Transport", 2


class DeviceError(Error):
    """A GPU or its driver failed, or has no memory left."""

    kind, code = "Device", 3


class UnsupportedError(Error):
    """This build, or this device, cannot do what was asked."""

    kind, code = "Unsupported", 4


class PeerError(Error):
    """A rank died, aborted, closed or was late, or a shrink went on without this one."""

    kind, code = "PeerFailed", 6


_MOST_NAMES = 8
_CLASSES = {known.kind: known for known in Error.__subclasses__()}


def make(kind: str, message: str, rank: int | None = None) -> Error:
    error = _CLASSES.get(kind, PeerError)(message)
    error.kind, error.rank = kind, rank
    return error


def timed_out(ranks: list[int], what: str) -> Error:
    names = ", ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMES])
    more = f" and {len(ranks) - _MOST_NAMES} more" if len(ranks) > _MOST_NAMES else ""
    return make("Timeout", f"{names}{more} {what}", ranks[0])
