"""Noting where a subprocess computes, for asyncmon to log once the program has ended.

Importing asyncmon any sooner would make time-outs fire, or meet the program's threads and mocks.
So only the CPU timer runs here, with no thread. Its signal is ignored by default, and it stops for
good before the program could notice.
"""

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import resource
import sys
from _thread import get_native_id
from sys import getprofile, gettrace
from time import CLOCK_MONOTONIC, clock_gettime_ns, thread_time_ns  # out of the reach of mocks

from _asyncmon_hook.cpu_timer import CpuTimer, is_monitored
from _asyncmon_hook.imports import STANDARD

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

    Stack = list[tuple[CodeType, int, str]]  # innermost first, each with its offset and module

_WORTH_AN_IMPORT = 50  # samples; the import takes about a fifth of their time
_DEEPEST = 100
_MOST_STACKS = 2000  # further ones count as an empty one
_ENOUGH = {"RLIMIT_AS": 2**32, "RLIMIT_DATA": 2**32, "RLIMIT_NOFILE": 256, "RLIMIT_NPROC": 256}
_DEPENDENCIES = {"msgspec", "psutil", "typing_extensions"}


class Tally:
    """Make it on the main thread, as Python starts."""

    GAP_NS = 20_000_000
    """The CPU time that a sample stands for."""

    def __init__(self) -> None:
        self.stacks: dict[tuple[int, ...], Stack] = {(): []}
        self.counts: dict[tuple[int, ...], int] = {}
        self.began_ns = clock_gettime_ns(CLOCK_MONOTONIC)
        self.ended_ns = self.began_ns
        self._thread_id = get_native_id()
        self._due_ns = thread_time_ns() + self.GAP_NS
        self._timer: CpuTimer | None = None
        self._wrapped: list[tuple[Any, str, Any, Any]] = []
        is_blocked = _signal.SIGURG in _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        if not is_blocked and _signal.getsignal(_signal.SIGURG) == _signal.SIG_DFL:
            self._start()

    def stop(self) -> None:
        timer = self._timer
        self._timer = None
        if timer is not None:
            self.ended_ns = clock_gettime_ns(CLOCK_MONOTONIC)
            timer.close()
        while self._wrapped:
            module, name, original, wrapper = self._wrapped.pop()
            if getattr(module, name) is wrapper:
                setattr(module, name, original)
        is_handled = _signal.getsignal(_signal.SIGURG) == self._on_signal
        if is_handled and get_native_id() == self._thread_id:
            _signal.signal(_signal.SIGURG, _signal.SIG_DFL)

    def is_worth_logging(self) -> bool:
        return sum(self.counts.values()) >= _WORTH_AN_IMPORT

    @staticmethod
    def can_import() -> bool:
        """Whether asyncmon would find the modules, the memory and the descriptors that it needs."""
        try:
            return not (_has_own_namesakes() or _is_confined())
        except Exception:  # the program has taken away what this needs, as a sandbox does
            return False

    def _start(self) -> None:
        try:
            self._timer = CpuTimer(self._thread_id, _signal.SIGURG, self._thread_id)
        except OSError:
            return
        _signal.signal(_signal.SIGURG, self._on_signal)
        _signal.siginterrupt(_signal.SIGURG, False)
        self._stop_at(_signal, "signal", _names_signal)
        self._stop_at(_signal, "getsignal", _names_signal)
        self._stop_at(faulthandler, "register", _names_signal)
        self._stop_at(_signal, "pthread_sigmask", _may_block_signal)
        self._stop_at(sys, "addaudithook", _always)
        for module in filter(None, (_signal, sys.modules.get("signal"))):
            self._stop_at(module, "set_wakeup_fd", _always)
        os.register_at_fork(after_in_child=self._leave_to_parent)
        self._timer.set(self._due_ns)

    def _leave_to_parent(self) -> None:
        self._timer = None
        self._thread_id = get_native_id()
        self.counts = {}
        self.stop()

    def _on_signal(self, number: int, frame: "FrameType | None") -> None:
        try:
            if gettrace() or getprofile() or is_monitored():
                self.stop()
            elif (timer := self._timer) is not None:
                self._note(frame)
                timer.set(self._due_ns)
        except (MemoryError, RecursionError):  # the timer repeats by itself
            return

    def _note(self, frame: "FrameType | None") -> None:
        stack: Stack = []
        key: list[int] = []
        while frame is not None and len(stack) < _DEEPEST:
            stack.append((frame.f_code, frame.f_lasti, str(frame.f_globals.get("__name__"))))
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        if len(self.stacks) < _MOST_STACKS:
            self.stacks.setdefault(tuple(key), stack)
        known = tuple(key) if tuple(key) in self.stacks else ()
        while self._due_ns <= thread_time_ns():  # a long call stands for all the moments in it
            self.counts[known] = self.counts.get(known, 0) + 1
            noise = clock_gettime_ns(CLOCK_MONOTONIC) * 7919  # so that no periodic work keeps step
            self._due_ns += self.GAP_NS // 2 + noise % self.GAP_NS

    def _stop_at(self, module: object, name: str, would_notice: "Callable[..., bool]") -> None:
        original = getattr(module, name)

        def wrapper(*args: "Any", **options: "Any") -> object:
            if self._timer is not None and would_notice(*args):
                self.stop()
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


def _always(*args: object) -> bool:
    return True


def _names_signal(*args: object) -> bool:
    return args[:1] in ((), (_signal.SIGURG,))


def _may_block_signal(*args: object) -> bool:
    numbers = args[-1] if args else ()
    return not isinstance(numbers, list | set | tuple) or _signal.SIGURG in numbers


def _has_own_namesakes() -> bool:
    for name in sys.modules.copy().keys() & (sys.stdlib_module_names | _DEPENDENCIES):
        module = sys.modules[name]
        file = getattr(module, "__file__", None) or STANDARD
        if module is None or not (file.startswith(STANDARD) or "-packages" in file):
            return True
    return False


def _is_confined() -> bool:
    limits = {name: resource.getrlimit(getattr(resource, name))[0] for name in _ENOUGH}
    return any(0 <= limits[name] < enough for name, enough in _ENOUGH.items())
