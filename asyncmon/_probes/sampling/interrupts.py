"""Interrupting the main thread as it computes, with a signal that the host never notices.

Invariants:
- The timer counts that thread's CPU time, so it never cuts a wait short.
- The signal is SIGURG, which is ignored by default. The host sees that default all along, and a
  handler of its own takes our handler's place.
- Python writes a byte for each signal to the host's wake-up descriptor. So where there is one, we
  signal only while an event loop is seen to read it.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from _asyncmon_hook.imports import after_import
from asyncmon._probes.sampling.kernel import CpuTimer
from asyncmon._runtime import masks, native, patching, signals
from asyncmon._runtime.frames import without_our_frames
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import Loop

SIGNAL: int = getattr(signal, "SIGURG", 0)

_PING_AFTER = 24  # signals; a loop's socket is full after about 280
_GIVE_UP_AFTER = 96

_builtin: Any = sys.modules["_signal"]


class Interrupts:
    """Calls `on_interrupt` on the main thread, from `start` to `stop`, where that is harmless."""

    def __init__(self) -> None:
        self.on_interrupt: Callable[[FrameType | None], None] | None = None
        self.due_ns = 0
        """The reading of the main thread's CPU clock for which the timer is set, or 0."""
        self.loop: Loop | None = None
        """The one that runs on the main thread."""
        self._thread_id = 0
        self._native_id = 0
        self._timer: CpuTimer | None = None
        self._echo: CpuTimer | None = None
        self._patches: list[patching.Undo] = []
        self._has_wakeup_descriptor = False
        self._unread = 0  # signals since the loop was last seen to turn
        self._is_compiler_told = False

    @property
    def has_echo(self) -> bool:
        return self._echo is not None

    def start(self, on_interrupt: Callable[[FrameType | None], None]) -> None:
        """Call `set` from time to time after this, as the main thread may take a while."""
        self.on_interrupt = on_interrupt
        if sys.platform == "linux":
            signals.on_main_thread(self._follow_wish)

    def stop(self) -> None:
        self.on_interrupt = None
        self.loop = None
        self._close_timers()
        if self._patches:
            signals.on_main_thread(self._follow_wish)

    def set(self, cpu_ns: int) -> None:
        """Have the next come then, if it can. 0 stops it, and a past moment would cut a wait."""
        timers = list(filter(None, (self._timer, self._echo)))
        self.due_ns = cpu_ns if timers and self._is_harmless() else 0
        for timer in timers:
            timer.set(self.due_ns)

    def start_echo(self) -> None:
        """From now on, signal the calling thread too, which is to wait for that."""
        if self._timer is not None and self._echo is None:
            with contextlib.suppress(OSError):
                self._echo = CpuTimer(self._native_id, SIGNAL, threading.get_native_id())

    def leave_to_parent(self) -> None:
        self._timer = None
        self._echo = None
        self._unread = 0
        self.stop()

    def note_signal(self) -> None:
        if self.loop is None:
            return
        self._unread += 1
        if self._unread == _PING_AFTER and not self.loop.call_soon(self._note_turn):
            self._unread = 0

    def note_loop(self, loop: Loop | None) -> None:
        if loop != self.loop:
            self._unread = 0
        self.loop = loop

    def uvloop(self) -> Loop | None:
        """`loop`, if that is a running one of uvloop's."""
        loop = self.loop
        if loop is None or loop.is_paused():
            return None
        return loop if type(loop.native).__module__.startswith("uvloop") else None

    def _note_turn(self) -> None:
        self._unread = 0

    def _is_harmless(self) -> bool:
        if self.loop is None or self.loop.is_paused():
            return not self._has_wakeup_descriptor
        # uvloop sets its descriptor by a function that it looked up before we could watch it.
        has_descriptor = self._has_wakeup_descriptor or self.uvloop() is not None
        return self._unread < _GIVE_UP_AFTER or not has_descriptor

    def _follow_wish(self) -> None:
        """On the main thread."""
        if self.on_interrupt is None:
            self._step_aside()
            while self._patches:
                self._patches.pop()()
            return
        if not self._patches:
            self._watch_host()
        self._step_in()

    def _watch_host(self) -> None:
        self._thread_id = native.get_ident()
        self._native_id = threading.get_native_id()
        descriptor = signal.set_wakeup_fd(-1)  # there is no other way to ask
        self._has_wakeup_descriptor = descriptor != -1
        if self._has_wakeup_descriptor:
            with contextlib.suppress(OSError, ValueError):  # the host has closed it
                signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
        self._patches.append(patching.wrap(signal, "set_wakeup_fd", self._set_wakeup_fd))
        self._patches.append(patching.wrap(_builtin, "getsignal", _hiding_ours))
        self._patches.append(patching.wrap(_builtin, "signal", self._set_hosts_handler))
        if not self._is_compiler_told:
            self._is_compiler_told = True
            after_import("torch._dynamo", _keep_from_compiler)

    def _step_in(self) -> None:
        if not _is_handled():
            if not signals.is_at_default(SIGNAL) or SIGNAL in masks.current():
                return
            signals.set_handler(SIGNAL, _on_signal)
            signal.siginterrupt(SIGNAL, False)
        if self._timer is None:
            with contextlib.suppress(OSError):
                self._timer = CpuTimer(self._native_id, SIGNAL, self._native_id)

    def _step_aside(self) -> None:
        self._close_timers()
        if _is_handled():
            signals.set_handler(SIGNAL, _builtin.SIG_DFL)

    def _close_timers(self) -> None:
        timers = self._timer, self._echo
        self._timer = None
        self._echo = None
        self.due_ns = 0
        for timer in filter(None, timers):
            timer.close()

    def _set_hosts_handler(self, original: patching.Function, *args: Any) -> object:
        if args[:1] != (SIGNAL,) or native.get_ident() != self._thread_id:
            return original(*args)
        self._step_aside()
        try:
            return original(*args)
        finally:
            if self.on_interrupt is not None:
                self._step_in()

    def _set_wakeup_fd(self, original: patching.Function, *args: Any, **options: Any) -> object:
        self.set(0)  # until the sampler has seen who reads it
        replaced = original(*args, **options)
        self._has_wakeup_descriptor = args[0] != -1
        return replaced


def _on_signal(number: int, frame: FrameType | None) -> None:
    on_interrupt = interrupts.on_interrupt
    if on_interrupt is None:
        return
    try:
        on_interrupt(frame)
    except RecursionError:  # the program is just below its limit
        pass
    except BaseException as error:  # from a handler of the host's, which has interrupted ours
        error.__traceback__ = without_our_frames(error.__traceback__)
        raise


def _is_handled() -> bool:
    return signals.get_handler(SIGNAL) is _on_signal


def _hiding_ours(getsignal: patching.Function, number: int) -> object:
    handler = getsignal(number)
    return _builtin.SIG_DFL if handler is _on_signal else handler


def _keep_from_compiler(dynamo: ModuleType) -> None:
    with contextlib.suppress(ImportError):  # a torch that is too old
        from asyncmon._torch.compiler import run_eagerly

        run_eagerly(_on_signal.__code__)


interrupts = Interrupts()
after_fork(Layer.FEATURES, interrupts.leave_to_parent)
