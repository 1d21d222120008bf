"""Ends what is still open when Python exits.

Python may never destroy an engine, and the other ranks would take that for a death.
"""

import atexit
import itertools
import sys
import weakref

from ._native import Engine

_ENGINES: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
_KEYS = itertools.count()


def release_at_exit(engine: Engine) -> Engine:
    _ENGINES[next(_KEYS)] = engine
    return engine


@atexit.register
def release_all() -> None:
    engines = list(_ENGINES.values())
    # At a prompt, an uncaught exception is not why Python exits.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if uncaught is not None:
        for engine in engines:
            engine.abort(repr(uncaught))
    for engine in reversed(engines):
        engine.release()
