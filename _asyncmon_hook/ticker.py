"""Interrupting a subprocess as it computes, for its tally.

Only the CPU timer runs here, with no thread. Its signal is ignored by default, and it stops for
good before the program could notice.
"""

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys
from _thread import get_native_id
from sys import getprofile, gettrace
from time import thread_time_ns  # out of the reach of mocks

from _asyncmon_hook.cpu_timer import CpuTimer, is_monitored
from _asyncmon_hook.tally import Tally

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_GAP_NS = 20_000_000  # of CPU time, on average


class Ticker:
    """Make it on the main thread, as Python starts."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._thread_id = get_native_id()
        self._due_ns = 0
        self._timer: CpuTimer | None = None
        self._wrapped: list[tuple[Any, str, Any, Any]] = []
        is_blocked = _signal.SIGURG in _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        is_free = not is_blocked and _signal.getsignal(_signal.SIGURG) == _signal.SIG_DFL
        if is_free and tally.is_understood:
            self._step_in()
            self._start_timer()

    def stop(self) -> None:
        was_running = self._timer is not None
        self._step_aside()
        if was_running and not _is_watched():
            self._tally.send(is_last=True)

    def _step_in(self) -> None:
        _signal.signal(_signal.SIGURG, self._on_signal)
        _signal.siginterrupt(_signal.SIGURG, False)
        self._stop_at(_signal, "signal", _names_signal)
        self._stop_at(_signal, "getsignal", _names_signal)
        self._stop_at(faulthandler, "register", _names_signal)
        self._stop_at(_signal, "pthread_sigmask", _may_block_signal)
        self._stop_at(sys, "addaudithook", _always)
        for module in filter(None, (_signal, sys.modules.get("signal"))):
            self._stop_at(module, "set_wakeup_fd", _always)
        os.register_at_fork(after_in_child=self._go_on_in_fork)

    def _step_aside(self) -> None:
        timer = self._timer
        self._timer = None
        if timer is not None:
            timer.close()
        while self._wrapped:
            module, name, original, wrapper = self._wrapped.pop()
            if getattr(module, name) is wrapper:
                setattr(module, name, original)
        is_handled = _signal.getsignal(_signal.SIGURG) == self._on_signal
        if is_handled and get_native_id() == self._thread_id:
            _signal.signal(_signal.SIGURG, _signal.SIG_DFL)

    def _start_timer(self) -> None:
        self._timer = None
        self._thread_id = get_native_id()
        self._due_ns = thread_time_ns() + _GAP_NS // 2
        try:
            self._timer = CpuTimer(self._thread_id, _signal.SIGURG, self._thread_id, 2 * _GAP_NS)
        except OSError:
            self._step_aside()
        else:
            self._timer.set(self._due_ns)

    def _go_on_in_fork(self) -> None:
        if self._timer is not None:
            self._tally.begin()
            self._start_timer()

    def _on_signal(self, number: int, frame: "FrameType | None") -> None:
        try:
            if _is_watched():
                self._step_aside()
            elif (timer := self._timer) is not None:
                if nanoseconds := self._pass_moments():
                    self._tally.add(frame, nanoseconds)
                timer.set(self._due_ns)
        except (MemoryError, RecursionError):  # the timer repeats by itself
            return
        except BaseException as error:  # of one of the program's handlers, which ran inside ours
            traceback = error.__traceback__
            while traceback and traceback.tb_frame.f_globals.get("__package__") == __package__:
                traceback = traceback.tb_next
            error.__traceback__ = traceback
            raise

    def _pass_moments(self) -> int:
        """Return the time that they stand for. A long call holds up many."""
        count = 0
        while self._due_ns <= (cpu_ns := thread_time_ns()):
            scatter_ns = cpu_ns * 7919 % _GAP_NS  # so that no periodic work keeps in step
            self._due_ns += _GAP_NS // 2 + scatter_ns
            count += 1
        return count * _GAP_NS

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


def _is_watched() -> bool:
    return bool(gettrace() or getprofile() or is_monitored())


def _always(*args: object) -> bool:
    return True


def _names_signal(*args: object) -> bool:
    return args[:1] in ((), (_signal.SIGURG,))


def _may_block_signal(*args: object) -> bool:
    numbers = args[-1] if args else ()
    return not isinstance(numbers, list | set | tuple) or _signal.SIGURG in numbers
