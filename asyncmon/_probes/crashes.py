"""Having faulthandler write down a fatal signal, unless the program uses it.

A process has one faulthandler, with one file. So we have it only while the program does not: to
the program it seems off, and each of the program's own calls finds it so.
"""

import ctypes
import faulthandler
import functools
import signal
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from _asyncmon_hook.imports import after_import
from asyncmon._runtime import patching, signals

_NAMES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV")
_FATAL = [] if sys.platform == "win32" else [signal.Signals[name] for name in _NAMES]
_ACTION_SIZE = 256  # bytes; room for any system's `struct sigaction`

_enable = faulthandler.enable
_disable = faulthandler.disable
_is_enabled = faulthandler.is_enabled


class _File:
    """faulthandler alone holds it. So it is gone once anyone has turned that off, or taken it."""

    def __init__(self, descriptor: int) -> None:
        self.fileno = lambda: descriptor


_descriptor: int | None = None  # where crashes are to go
_file: Callable[[], _File | None] = lambda: None  # noqa: E731
_c_handler = 0  # faulthandler's
_patches = patching.Patches()


def catch(descriptor: int) -> None:
    """From now on, have a crash written to this. Call it first on the main thread, if possible."""
    global _descriptor
    _descriptor = descriptor
    if _FATAL and not _patches:
        _patches.wrap(faulthandler, "enable", _stepping_aside)
        _patches.wrap(faulthandler, "disable", _stepping_aside)
        _patches.wrap(faulthandler, "is_enabled", _hiding)
        _watch_loaders()
    _arm()


def release() -> None:
    global _descriptor
    _descriptor = None
    _disarm()
    _patches.undo()


def is_catching() -> bool:
    return _file() is not None


def catches_all() -> bool:
    """The program may have set a handler in the place of one of ours."""
    return is_catching() and all(signals.get_c_handler(number) == _c_handler for number in _FATAL)


def _arm(over_others: bool = False) -> None:
    """A handler that is there already may recover, as a JVM's does. Ours would kill the process."""
    global _file, _c_handler
    if _descriptor is None or not _FATAL:
        return
    was_enabled = _is_enabled()
    is_free = not was_enabled and (over_others or all(map(signals.is_at_default, _FATAL)))
    if not (is_free or is_catching()):
        return
    file: Any = _File(_descriptor)
    _enable(file, all_threads=True)
    _file = weakref.ref(file)
    if not was_enabled:
        _c_handler = signals.get_c_handler(signal.SIGSEGV)


def _disarm() -> None:
    """faulthandler puts back what it found, also over a handler that the program has set since."""
    if not is_catching():
        return
    sigaction = ctypes.PyDLL(None).sigaction
    programs = {}
    for number in _FATAL:
        if signals.get_c_handler(number) != _c_handler:
            programs[number] = ctypes.create_string_buffer(_ACTION_SIZE)
            sigaction(number, None, programs[number])
    _disable()
    for number, action in programs.items():
        sigaction(number, action, None)


def _stepping_aside(original: patching.Function, *args: Any, **options: Any) -> object:
    _disarm()
    try:
        return original(*args, **options)
    finally:
        _arm()


def _hiding(is_enabled: patching.Function) -> bool:
    return is_enabled() and not is_catching()


@functools.cache
def _watch_loaders() -> None:
    """A loader's worker sets handlers that print a line and die. Ours goes on top of them."""

    def set_handlers(original: patching.Function) -> None:
        was_catching = is_catching()
        _disarm()
        original()
        _arm(over_others=was_catching)

    def watch(module: ModuleType) -> None:
        if hasattr(module, "_set_worker_signal_handlers"):
            patching.wrap(module, "_set_worker_signal_handlers", set_handlers)

    after_import("torch.utils.data._utils.signal_handling", watch)
