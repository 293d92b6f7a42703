"""Looking through the wrappers that users put around their functions."""

import functools
import inspect
from typing import Any


def _unwrap(target: object) -> object:
    while isinstance(target, functools.partial):
        target = target.func
    return target


def is_async(target: object) -> bool:
    """Whether calling `target` is declared to give a coroutine."""
    target = _unwrap(target)
    if inspect.iscoroutinefunction(target):
        return True
    return callable(target) and inspect.iscoroutinefunction(type(target).__call__)


def member(target: object, name: str) -> Any:
    """An attribute that `target` really has, or None. A mock makes up any that it is asked for."""
    if inspect.getattr_static(target, name, None) is None:
        return None
    return getattr(target, name, None)


def name_of(target: object) -> str:
    target = _unwrap(target)
    return str(getattr(target, "__qualname__", type(target).__qualname__))
