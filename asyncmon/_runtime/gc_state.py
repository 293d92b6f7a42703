"""Knowing whether the garbage collector is what called us.

The callbacks here run no Python code, in which a Ctrl-C that came during the collection would be
raised and then ignored. Each is `getattr`, which gets the phase, and a dict that it takes for the
default. The phase names a property whose getter is made of C functions alone.
"""

import functools
import gc
from threading import get_native_id  # gevent replaces `get_ident` with Python code

_collectors: set[int] = set()  # the thread that runs a collection, while it does

_note_collector = map(_collectors.add, iter(get_native_id, None))
_forget_collector = iter(_collectors.clear, object())


class _OnStart:
    start = property(functools.partial(next, _note_collector))


class _OnStop:
    stop = property(functools.partial(next, _forget_collector))


_first = functools.partial(getattr, _OnStart())
_last = functools.partial(getattr, _OnStop())


def is_collecting() -> bool:
    """Whether this thread runs a collection, with its finalizers and the host's own callbacks."""
    callbacks = gc.callbacks
    is_watched = len(callbacks) > 1 and callbacks[0] is _first and callbacks[-1] is _last
    if not (is_watched or watch_collections() or _collectors):
        return True  # one runs outside our callbacks, so this thread cannot be ruled out
    return bool(_collectors) and get_native_id() in _collectors


def watch_collections() -> bool:
    """Make our callbacks the first and the last. False if a collection is in the way."""
    callbacks = gc.callbacks
    before = gc.get_stats()
    gc.collect(0)  # which does nothing while any thread collects
    if gc.get_stats() == before:
        return False
    others = [callback for callback in callbacks if callback not in (_first, _last)]
    callbacks[:] = [_first, *others, _last]
    _collectors.discard(get_native_id())  # it is left over if the host had removed `_last`
    return True
