"""Waking a subprocess once it has lasted, so that a brief one never waits for asyncmon's import.

A thread would be in the way of a sandbox's limits, so a CPU timer interrupts the main thread. Its
signal is ignored by default. If the program could notice that, or the import, it is left asleep.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import faulthandler
import os
import resource
import sys
import time

from _asyncmon_hook.cpu_timer import CpuTimer
from _asyncmon_hook.imports import STANDARD

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_AGE = 1.0  # seconds, of which the import takes about a fifth
_GAP_NS = 50_000_000  # of CPU time
_MOST_SIGNALS = 200  # an event loop that does not turn has room for about 280
_LOOPS = ("anyio", "asyncio", "trio", "uvloop")
_ENOUGH = {"RLIMIT_AS": 2**32, "RLIMIT_DATA": 2**32, "RLIMIT_NOFILE": 256, "RLIMIT_NPROC": 256}
_DEPENDENCIES = {"msgspec", "psutil", "typing_extensions"}


class Alarm:
    """Make it on the main thread, as Python starts."""

    def __init__(self, wake: "Callable[[], object]") -> None:
        self._wake = wake
        self._timer: CpuTimer | None = None
        self._wrapped: list[tuple[Any, str, Any, Any]] = []
        is_blocked = _signal.SIGURG in _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        if is_blocked or _signal.getsignal(_signal.SIGURG) != _signal.SIG_DFL:
            return
        self._begin()
        if self._timer is None:
            return
        _signal.signal(_signal.SIGURG, self._on_signal)
        _signal.siginterrupt(_signal.SIGURG, False)
        self._wrap(_signal, "signal", _names_signal)
        self._wrap(_signal, "getsignal", _names_signal)
        self._wrap(faulthandler, "register", _names_signal)
        self._wrap(_signal, "pthread_sigmask", _may_block_signal)
        for module in filter(None, (_signal, sys.modules.get("signal"))):
            self._wrap(module, "set_wakeup_fd", _is_no_event_loop)
        os.register_at_fork(after_in_child=self._begin_in_fork)
        atexit.register(self.cancel)

    def cancel(self) -> None:
        timer = self._timer
        self._timer = None
        if timer is not None:
            timer.close()
        while self._wrapped:
            module, name, original, wrapper = self._wrapped.pop()
            if getattr(module, name) is wrapper:
                setattr(module, name, original)
        if timer is not None and _thread.get_native_id() == self._thread_id:
            _signal.signal(_signal.SIGURG, _signal.SIG_DFL)

    def _begin(self) -> None:
        self._began = time.monotonic()
        self._signals = 0
        self._thread_id = _thread.get_native_id()
        try:
            self._timer = CpuTimer(self._thread_id, _signal.SIGURG, self._thread_id)
        except OSError:
            self._timer = None
        else:
            self._timer.set(time.thread_time_ns() + _GAP_NS)

    def _begin_in_fork(self) -> None:
        if self._timer is not None:
            self._begin()

    def _on_signal(self, number: int, frame: object) -> None:
        try:
            self._go_off()
        except RecursionError:  # the program is just below its limit; the timer repeats
            return

    def _go_off(self) -> None:
        timer = self._timer
        if timer is None:
            return
        self._signals += 1
        is_importing = sys.modules["_frozen_importlib"]._module_locks  # noqa: SLF001
        is_ripe = time.monotonic() - self._began >= _AGE and not is_importing
        if not is_ripe and self._signals < _MOST_SIGNALS:
            timer.set(time.thread_time_ns() + _GAP_NS)
            return
        self.cancel()
        if is_ripe:
            _call_undisturbed(self._wake_if_harmless)

    def _wake_if_harmless(self) -> None:
        try:
            is_harmless = not (_is_traced() or _has_own_namesakes() or _is_confined())
        except Exception:  # the program has taken away what this needs, as a sandbox does
            return
        if is_harmless:
            self._wake()

    def _wrap(self, module: object, name: str, would_notice: "Callable[..., bool]") -> None:
        original = getattr(module, name)

        def wrapper(*args: "Any", **options: "Any") -> object:
            if self._timer is not None and would_notice(*args):
                self.cancel()
            try:
                return original(*args, **options)
            except BaseException as error:
                if error.__traceback__ is not None:
                    error.__traceback__ = error.__traceback__.tb_next
                raise

        wrapper.__name__ = name
        wrapper.__doc__ = original.__doc__
        setattr(module, name, wrapper)
        self._wrapped.append((module, name, original, wrapper))


def _names_signal(*args: object) -> bool:
    return args[:1] in ((), (_signal.SIGURG,))


def _may_block_signal(*args: object) -> bool:
    numbers = args[-1] if args else ()
    return not isinstance(numbers, list | set | tuple) or _signal.SIGURG in numbers


def _is_no_event_loop(*args: object) -> bool:
    """Those ignore the byte that each signal writes to their wake-up descriptor."""
    caller = sys._getframe(1).f_back
    return caller is None or not str(caller.f_globals.get("__name__")).startswith(_LOOPS)


def _is_traced() -> bool:
    return sys.gettrace() is not None or sys.getprofile() is not None


def _has_own_namesakes() -> bool:
    """Whether it has imported a module of its own in the place of one that we need."""
    for name in sys.modules.copy().keys() & (sys.stdlib_module_names | _DEPENDENCIES):
        module = sys.modules[name]
        file = getattr(module, "__file__", None) or STANDARD
        if module is None or not (file.startswith(STANDARD) or "-packages" in file):
            return True
    return False


def _is_confined() -> bool:
    limits = {name: resource.getrlimit(getattr(resource, name))[0] for name in _ENOUGH}
    return any(0 <= limits[name] < enough for name, enough in _ENOUGH.items())


def _call_undisturbed(function: "Callable[[], object]") -> None:
    """An error that one of the program's signal handlers raised in there would be lost."""
    handled = [number for number in _signal.valid_signals() if callable(_signal.getsignal(number))]
    before = _signal.pthread_sigmask(_signal.SIG_BLOCK, handled)
    try:
        function()
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)
