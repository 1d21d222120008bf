"""Ends what is still open when Python exits.

Python may never destroy an engine, and the other ranks would take that for a death.
"""

import atexit
import itertools
import sys
import weakref
from types import TracebackType

from ._native import Engine

_ENGINES: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
_KEYS = itertools.count()
_EARLIER_HOOK = sys.excepthook


def release_at_exit(engine: Engine) -> Engine:
    _ENGINES[next(_KEYS)] = engine
    return engine


def _abort_all(uncaught: BaseException | None) -> None:
    # At a prompt, an uncaught exception does not end Python.
    if uncaught is not None and not hasattr(sys, "ps1") and not sys.flags.inspect:
        for engine in list(_ENGINES.values()):
            engine.abort(repr(uncaught))


def _on_uncaught(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Python runs exit handlers only once its threads have ended, and one may be in a call."""
    _abort_all(error)
    _EARLIER_HOOK(kind, error, traceback)


sys.excepthook = _on_uncaught


@atexit.register
def release_all() -> None:
    # The program may have replaced the hook.
    _abort_all(getattr(sys, "last_value", None))
    for engine in reversed(list(_ENGINES.values())):
        engine.release()
