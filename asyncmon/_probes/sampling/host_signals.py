"""What the host does with signals on its main thread, which the CPU timer's must not disturb."""

import asyncio
import contextlib
import faulthandler
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from asyncmon._runtime import masks, native, patching
from asyncmon._runtime.frames import is_our_frame, module_of
from asyncmon._runtime.loops import Loop, current_loop

SIGNAL: int = getattr(signal, "SIGURG", 0)

_NONE = -1
_LOOPS = ("anyio", "asyncio", "trio", "uvloop")


class HostSignals:
    """`stop_timer` is called before the host could notice a signal.

    `restart_timer` is called after that, as a busy loop may starve the look that would do it. The
    host sets a handler of its own for `SIGNAL` inside `stepping_aside()`.
    """

    def __init__(
        self,
        stop_timer: Callable[[], None],
        restart_timer: Callable[[], None],
        stepping_aside: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._stop_timer = stop_timer
        self._restart_timer = restart_timer
        self._stepping_aside = stepping_aside
        self._thread_id = 0
        self._is_masked = False
        self._is_closing = False  # a loop closes its descriptor before it gives that up
        self._patches = patching.Patches()
        self._closers: set[type] = set()  # the classes whose `close` is watched
        self._descriptor = _NONE  # for wake-ups
        self._hosts_descriptor = _NONE  # the latest that was no event loop's

    @property
    def has_descriptor(self) -> bool:
        return self._descriptor != _NONE

    @property
    def would_notice(self) -> bool:
        """A signal that is blocked stays pending, and each writes to the wake-up descriptor."""
        is_hosts = self.has_descriptor and self._descriptor == self._hosts_descriptor
        return self._is_masked or self._is_closing or is_hosts

    def watch(self, patches: patching.Patches) -> None:
        """On the main thread."""
        self._thread_id = native.get_ident()
        self._is_masked = SIGNAL in masks.current()
        self._descriptor = signal.set_wakeup_fd(_NONE)  # there is no other way to ask
        if self.has_descriptor:
            with contextlib.suppress(OSError, ValueError):  # the host has closed it
                signal.set_wakeup_fd(self._descriptor, warn_on_full_buffer=False)
        self._hosts_descriptor = _NONE if _has_own_descriptor(current_loop()) else self._descriptor
        self._patches = patches
        self._closers = set()
        self._watch_closing()
        patches.wrap(signal, "pthread_sigmask", self._set_mask)
        patches.wrap(signal, "set_wakeup_fd", self._set_wakeup_fd)
        patches.wrap(faulthandler, "register", self._set_handler)
        patches.wrap(sys.modules["_signal"], "signal", self._set_handler)

    def _watch_closing(self) -> None:
        trios = sys.modules.get("trio._core._wakeup_socketpair")
        for closer in (asyncio.SelectorEventLoop, getattr(trios, "WakeupSocketpair", None)):
            if closer is not None and closer not in self._closers:
                self._closers.add(closer)
                self._patches.wrap(closer, "close", self._close)

    def _close(self, original: patching.Function, closer: object) -> object:
        if native.get_ident() != self._thread_id or not self.has_descriptor:
            return original(closer)
        if self._is_closing:  # by a finalizer, amid the closing of another
            return original(closer)
        try:
            self._is_closing = True
            self._stop_timer()
            result = original(closer)
        finally:
            self._is_closing = False
        self._restart_timer()
        return result

    def _set_handler(self, original: patching.Function, *args: Any, **options: Any) -> object:
        if args[:1] != (SIGNAL,) or native.get_ident() != self._thread_id:
            return original(*args, **options)
        with self._stepping_aside():
            return original(*args, **options)

    def _set_mask(self, original: patching.Function, *args: Any, **options: Any) -> object:
        caller = _wrappers_caller()
        if native.get_ident() != self._thread_id or (caller and is_our_frame(caller)):
            return original(*args, **options)
        self._is_masked = True
        self._stop_timer()
        try:
            before = original(*args, **options)
        finally:
            self._is_masked = SIGNAL in original(signal.SIG_BLOCK, ())
        self._restart_timer()
        return before

    def _set_wakeup_fd(self, original: patching.Function, *args: Any, **options: Any) -> object:
        caller = _wrappers_caller()
        is_loops = caller is not None and _starts_loop(caller)
        if not is_loops:
            self._stop_timer()
        elif self._patches:
            self._watch_closing()  # trio may have been imported since
        replaced = original(*args, **options)
        self._descriptor = args[0]
        if not is_loops:
            self._hosts_descriptor = args[0]
        if self.would_notice:  # uvloop has put the host's back
            self._stop_timer()
        elif not is_loops:
            self._restart_timer()
        return replaced


def _wrappers_caller() -> FrameType | None:
    """None for a call from C, as by `atexit`."""
    return sys._getframe(2).f_back


def _starts_loop(caller: FrameType) -> bool:
    """uvloop has no frames, so its caller is the one that runs it."""
    names = caller.f_code.co_names
    if "set_wakeup_fd" in names:
        return module_of(caller).startswith(_LOOPS)
    return "run_forever" in names or "run_until_complete" in names


def _has_own_descriptor(loop: Loop | None) -> bool:
    """asyncio's own loop sets one only for its handlers of signals."""
    return loop is not None and bool(getattr(loop.native, "_signal_handlers", True))
