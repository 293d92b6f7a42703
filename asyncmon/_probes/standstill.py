"""Reading another thread's frames, in a Python without the GIL.

There, a frame's memory may be freed while it is read, which crashes the process. So all other
threads are stopped meanwhile, as they are for the collector. No Python code may run until they go
on: it could start a collection, or want a lock that one of them holds.
"""

import contextlib
import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, TypeVar

from asyncmon._runtime.native import has_gil

T = TypeVar("T")

_fields_of = operator.attrgetter("f_code", "f_globals", "f_lineno", "f_lasti")


def read(values: Iterable[T]) -> list[T]:
    """Exhaust an iterator that is lazy and all in C. Empty if that cannot be done safely."""
    if has_gil():
        return list(values)
    if _STOP is None or _GO_ON is None or _has_audit_hook():
        return []
    steps: Any = _STOP, functools.partial(list, values), _GO_ON
    results: list[Any] = []
    try:
        results.extend(map(operator.call, steps))
    finally:
        if len(results) == 1:  # the reading has raised
            _GO_ON()
    return list(results[1])


def reader() -> Callable[[Iterable[Any]], list[Any]]:
    """`read`, or something quicker that does the same."""
    return list if has_gil() else read


class FrameCopy:
    """Where a frame was. It can be read at leisure, and is equal to that frame."""

    def __init__(
        self,
        frame: FrameType,
        code: CodeType,
        variables: dict[str, Any],
        line: int | None,
        offset: int,
    ) -> None:
        self._frame = frame
        self.f_code = code
        self.f_globals = variables
        self.f_lineno = line
        self.f_lasti = offset

    @property
    def f_locals(self) -> dict[str, Any]:
        proxies = map(operator.attrgetter("f_locals"), [self._frame])
        return next(iter(read(map(dict, proxies))), {})

    def __eq__(self, other: object) -> bool:
        return self._frame is (other._frame if isinstance(other, FrameCopy) else other)

    def __hash__(self) -> int:
        return hash(self._frame)


def copies_of(frames: Iterable[FrameType]) -> list[Any]:
    """A `FrameCopy` of each, all of one moment. With the GIL, frames need none."""
    if has_gil():
        return list(frames)
    frames, again = itertools.tee(frames)
    found = read(zip(frames, map(_fields_of, again), strict=True))
    disown(frame for frame, _ in found)
    return [FrameCopy(frame, *fields) for frame, fields in found]


def disown(frames: Iterable[FrameType]) -> None:
    """Let these frames, and their variables, be freed as soon as their calls return.

    Python makes a frame's object when it is first asked for, and the thread that asked owns it.
    If another thread drops the last reference, the object waits for its owner, who may sleep for
    long. So we take a reference, and drop it as another thread would. Python answers that by
    leaving the object without an owner.
    """
    if _TAKE is None or _DROP_AS_OTHER is None:
        return
    held = list(frames)
    with contextlib.suppress(Exception):  # an audit hook may refuse
        list(zip(map(_TAKE, held), map(_DROP_AS_OTHER, held), strict=True))  # in C, for Ctrl-C


def callers_from(frame: FrameType | None) -> Iterable[Any]:
    """A frame and its callers, as an iterator that `read` can take."""
    steps: Any = itertools.chain([frame], itertools.repeat("f_back"))
    return itertools.takewhile(bool, itertools.accumulate(steps, getattr))


def _has_audit_hook() -> bool:
    """Reading a frame would call that. Python checks an event's format only if there is one."""
    try:
        _audit(b"asyncmon", b"?")
    except Exception:  # or the hook has refused this very call
        return True
    return False


def _for_interpreter(name: str) -> Callable[[], object] | None:
    if has_gil() or not hasattr(ctypes.pythonapi, name):
        return None
    current = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))
    function = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, ctypes.pythonapi))
    return functools.partial(function, current())


def _for_object(name: str) -> Callable[[object], object] | None:
    if has_gil() or not hasattr(ctypes.pythonapi, name):
        return None
    return ctypes.PYFUNCTYPE(None, ctypes.py_object)((name, ctypes.pythonapi))


# They are looked up at once, as that too is told to audit hooks.
_STOP = _for_interpreter("_PyEval_StopTheWorld")
_GO_ON = _for_interpreter("_PyEval_StartTheWorld")
_TAKE = _for_object("Py_IncRef")
_DROP_AS_OTHER = _for_object("_Py_DecRefShared")
_audit = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)(
    ("PySys_Audit", ctypes.pythonapi)
)
