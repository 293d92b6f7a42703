"""Interrupting the main thread as it computes, with a signal that the host never notices.

Invariants:
- The timer counts that thread's CPU time, so it never cuts a wait short.
- The signal is SIGURG, which is ignored by default. The host sees that default all along, and a
  handler of its own takes our handler's place.
- Python writes a byte for each signal to the host's wake-up descriptor. So we take no
  signal while there is one, unless it is an event loop's, and that loop is seen to turn.
"""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from _asyncmon_hook.cpu_timer import CpuTimer
from _asyncmon_hook.imports import after_import
from asyncmon._probes.sampling.host_signals import SIGNAL, HostSignals
from asyncmon._runtime import patching, signals
from asyncmon._runtime.frames import without_our_frames
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import Loop

_PING_AFTER = 24  # signals; a loop's socket is full after about 280
_GIVE_UP_AFTER = 96
_HEADROOM = 40  # calls below the recursion limit, which a sample may need
_NESTED: Any = ()
for _ in range(_HEADROOM):
    _NESTED = (_NESTED,)

_builtin: Any = sys.modules["_signal"]


class Interrupts:
    """Calls `on_interrupt` on the main thread, from `start` to `stop`, where that is harmless."""

    def __init__(self) -> None:
        self.on_interrupt: Callable[[FrameType | None], None] | None = None
        self.on_stop: Callable[[], None] = lambda: None
        """Called when something that the host does has stopped the timer."""
        self.on_restart: Callable[[], None] = lambda: None
        """Called on the main thread when the timer may be set again."""
        self.due_ns = 0
        """The reading of the main thread's CPU clock for which the timer is set, or 0."""
        self.loop: Loop | None = None
        """The one that runs on the main thread."""
        self._native_id = 0
        self._timer: CpuTimer | None = None
        self._echo: CpuTimer | None = None
        self._patches = patching.Patches()
        self._c_handler = 0  # the address of Python's
        self._host = HostSignals(self._stop_for_host, self._restart, self._stepping_aside)
        self._is_pinged = False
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
        self.on_stop = lambda: None
        self.on_restart = lambda: None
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
        self._note_turn()
        self.stop()

    def note_signal(self) -> None:
        self._unread += 1
        self._ping()

    def note_loop(self, loop: Loop | None) -> None:
        if loop is not None and loop != self.loop:
            self._is_pinged = False
        self.loop = loop
        self._ping()

    def uvloop(self) -> Loop | None:
        """`loop`, if that is a running one of uvloop's."""
        loop = self.loop
        if loop is None or loop.is_paused():
            return None
        return loop if type(loop.native).__module__.startswith("uvloop") else None

    def _ping(self) -> None:
        loop = self.loop
        if loop is not None and self._unread >= _PING_AFTER and not self._is_pinged:
            self._is_pinged = loop.call_soon(self._note_turn)

    def _note_turn(self) -> None:
        self._unread = 0
        self._is_pinged = False

    def _is_harmless(self) -> bool:
        if self._host.would_notice:
            return False
        # uvloop may set its descriptor by a function that it looked up before we could watch it.
        if not self._host.has_descriptor and self.uvloop() is None:
            self._unread = 0
        return self._unread < _GIVE_UP_AFTER

    def _follow_wish(self) -> None:
        """On the main thread."""
        if self.on_interrupt is None:
            self._step_aside()
            self._patches.undo()
            return
        if not self._patches:
            self._watch_host()
        self._step_in()

    def _watch_host(self) -> None:
        self._native_id = threading.get_native_id()
        self._host.watch(self._patches)
        signals.hide_handler(_on_signal, self._patches)
        if not self._is_compiler_told:
            self._is_compiler_told = True
            after_import("torch._dynamo", _keep_from_compiler)

    def _step_in(self) -> None:
        if not _is_handled():
            if not signals.is_at_default(SIGNAL):
                return
            signals.set_handler(SIGNAL, _on_signal)
            signal.siginterrupt(SIGNAL, False)
            self._c_handler = signals.get_c_handler(SIGNAL)
        if self._timer is None:
            with contextlib.suppress(OSError):
                self._timer = CpuTimer(self._native_id, SIGNAL, self._native_id)

    def _step_aside(self) -> None:
        self._close_timers()
        if _is_handled() and signals.get_c_handler(SIGNAL) == self._c_handler:
            signals.set_handler(SIGNAL, _builtin.SIG_DFL)

    def _close_timers(self) -> None:
        timers = self._timer, self._echo
        self._timer = None
        self._echo = None
        self.due_ns = 0
        for timer in filter(None, timers):
            timer.close()

    @contextlib.contextmanager
    def _stepping_aside(self) -> Iterator[None]:
        self._step_aside()
        try:
            yield
        finally:
            if self.on_interrupt is not None:
                self._step_in()
                self.on_stop()

    def _stop_for_host(self) -> None:
        self.set(0)
        self.on_stop()

    def _restart(self) -> None:
        try:
            self.on_restart()
        except Exception as error:  # as under a mock of the clock; then a look sets the timer
            if _is_from_hosts_handler(error):
                raise


def _on_signal(number: int, frame: FrameType | None) -> None:
    on_interrupt = interrupts.on_interrupt
    if on_interrupt is None:
        return
    try:
        # On 3.11, a collection that begins right at the limit cannot call our callbacks, and prints
        # that. This raises `RecursionError` if the limit is near, and makes no object on its way.
        isinstance(None, _NESTED)
        on_interrupt(frame)
    except BaseException as error:
        is_ours = isinstance(error, RecursionError)  # where no further call may be possible
        if not is_ours and (not isinstance(error, Exception) or _is_from_hosts_handler(error)):
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise
        # The program is just below its recursion limit, or an audit hook has refused something.
        interrupts.due_ns = 0


def _is_from_hosts_handler(error: Exception) -> bool:
    """That may have interrupted ours. Then it was given one of our frames."""
    with contextlib.suppress(Exception):  # an audit hook may refuse this too
        for frame, _ in traceback.walk_tb(without_our_frames(error.__traceback__)):
            for value in frame.f_locals.values():
                given = value if type(value) is tuple else (value,)
                if any(type(one) is FrameType for one in given):
                    return True
    return False


def _is_handled() -> bool:
    return signals.get_handler(SIGNAL) is _on_signal


def _keep_from_compiler(dynamo: ModuleType) -> None:
    with contextlib.suppress(ImportError):  # a torch that is too old
        from asyncmon._torch.compiler import run_eagerly

        run_eagerly(_on_signal.__code__)


interrupts = Interrupts()
after_fork(Layer.FEATURES, interrupts.leave_to_parent)
