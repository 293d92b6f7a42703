"""Knowing whether the garbage collector is what called us.

The callbacks here run no Python code, in which a Ctrl-C that came during the collection would be
raised and then ignored. Each is `setattr`, which gets the phase and a dict that is never empty.
"""

import functools
import gc

_running: set[str] = set()  # not empty during a collection


class _OnStart(tuple[()]):
    start = property(fset=_running.update)


class _OnStop(tuple[()]):
    stop = property(fset=_running.difference_update)


_first = functools.partial(setattr, _OnStart())
_last = functools.partial(setattr, _OnStop())


def is_collecting() -> bool:
    """Whether a collection is running, with its finalizers and the host's own callbacks."""
    callbacks = gc.callbacks
    if len(callbacks) > 1 and callbacks[0] is _first and callbacks[-1] is _last:
        return bool(_running)
    before = gc.get_stats()
    gc.collect(0)  # which does nothing inside a collection
    if gc.get_stats() == before:
        return True
    callbacks[:] = [_first, *(each for each in callbacks if each not in (_first, _last)), _last]
    _running.clear()
    return False
