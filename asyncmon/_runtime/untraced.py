"""Keeping `torch.compile` out of the library, at no cost to programs that do not use it."""

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_entry_points: list[CodeType] = []


class _Tripwire:
    """True. The compiler tests it on meeting a function, which tells us that torch is in use."""

    def __bool__(self) -> bool:
        from asyncmon._torch.compiler import run_eagerly

        while _entry_points:
            run_eagerly(_entry_points.pop())
        return True


def untraced(function: F) -> F:
    """Make a call of `function` a graph break, with nothing inside it compiled.

    Traced, it would be compiled again whenever a stat's state changed, and our numpy code would
    become torch operators. `torch.compiler.disable` needs torch imported, and wraps every call.
    """
    _entry_points.append(function.__code__)
    vars(function)["_torchdynamo_disable"] = _Tripwire()
    return function
