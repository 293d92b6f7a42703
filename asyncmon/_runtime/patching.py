"""Standing in for another library's function, and stepping down again."""

import functools
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from asyncmon._runtime.frames import without_our_frames

Function = Callable[..., Any]
Undo = Callable[[], None]

_INHERITED = object()

# Programs look a function of `os` up in these, to know what it can do.
_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)


class _Builtin(functools.partial[Any]):
    """It passes for the function in C that its function wraps."""

    __class__ = BuiltinFunctionType  # type: ignore[assignment]  # for `inspect.isbuiltin`

    def __get__(self, instance: object, owner: type | None = None) -> "_Builtin":
        return self  # as an attribute of a class, it does not become a method

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original(), name)

    def __reduce__(self) -> str:
        return self.func.__qualname__

    def __repr__(self) -> str:
        return repr(self._original())

    def _original(self) -> object:
        return vars(self.func)["__wrapped__"]


class Patches:
    """Those that are undone together. Each is noted before it is made, so Ctrl-C leaves none."""

    def __init__(self) -> None:
        self._undos: list[Undo] = []

    def __bool__(self) -> bool:
        return bool(self._undos)

    def wrap(self, owner: Any, name: str, around: Function) -> None:
        replace(owner, name, _wrapping(around), self._undos.append)

    def on_undo(self, undo: Undo) -> None:
        self._undos.append(undo)

    def undo(self) -> None:
        while undos := self._undos[-1:]:
            undos[0]()
            del self._undos[-1:]


def replace(
    owner: Any,
    name: str,
    make_wrapper: Callable[[Function], Function],
    before: Callable[[Undo], object] = lambda undo: None,
) -> Undo:
    """Put `make_wrapper(function)` in the place of a module's or a class's function.

    A wrapper that other code has since wrapped stays in place, so it must go on working.
    `before` gets the undo ahead of the change.
    """
    function = getattr(owner, name)
    replaced = vars(owner).get(name, _INHERITED)
    if isinstance(replaced, classmethod):
        function = replaced.__func__  # unbound, so that a subclass's call keeps its class
    wrapper = functools.wraps(function, updated=())(make_wrapper(function))
    if isinstance(function, FunctionType):
        vars(wrapper).update(vars(function) | vars(wrapper))  # as a decorator has set them
    # pickle finds a function by these two, and `os._exit` calls itself `posix._exit`.
    if isinstance(owner, ModuleType):
        wrapper.__module__ = owner.__name__
        wrapper.__qualname__ = name
    elif isinstance(owner, type):
        wrapper.__module__ = owner.__module__
        wrapper.__qualname__ = f"{owner.__qualname__}.{name}"

    installed: Any = wrapper
    if isinstance(replaced, staticmethod | classmethod):
        installed = type(replaced)(wrapper)
    elif isinstance(replaced, BuiltinFunctionType):
        installed = functools.update_wrapper(_Builtin(wrapper), wrapper)
    abilities = [able for able in _ABILITIES if owner is os and function in able]

    def undo() -> None:
        if vars(owner).get(name) is not installed:
            return
        for able in abilities:
            able.discard(installed)
        if replaced is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, replaced)

    before(undo)
    for able in abilities:
        able.add(installed)
    setattr(owner, name, installed)
    return undo


def wrap(owner: Any, name: str, around: Function) -> Undo:
    """Have `around(original, *args, **kwargs)` take each call. No traceback shows its frames."""
    return replace(owner, name, _wrapping(around))


def _wrapping(around: Function) -> Callable[[Function], Function]:
    is_finalizing = sys.is_finalizing  # by then, the globals of our modules may be gone

    def make_wrapper(original: Function) -> Function:
        # Finalizers call these. In others, `torch.compile` would warn of the question.
        is_builtin = isinstance(original, BuiltinFunctionType)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_builtin and is_finalizing():
                return original(*args, **kwargs)
            try:
                return around(original, *args, **kwargs)
            except BaseException as error:
                error.__traceback__ = without_our_frames(error.__traceback__)
                raise

        return wrapper

    return make_wrapper
