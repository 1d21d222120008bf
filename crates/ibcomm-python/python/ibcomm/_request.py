"""A call that has been started."""

from typing import final

from . import _native


@final
class Request:
    """A call that goes on in the background. Leave its arrays alone until it has ended.

    It keeps them alive until then, and runs to its end even if it is dropped.
    """

    __slots__ = ("_request",)

    def __init__(self, request: _native.Request) -> None:
        self._request = request

    def test(self) -> bool:
        """Whether the call has ended, so that `wait` would return at once."""
        return self._request.test()

    def wait(self) -> None:
        """Waits for the call to end, and raises if it failed. Any thread may, and more than once."""
        self._request.wait()
