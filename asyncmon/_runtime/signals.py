"""Shutting down on a signal that would kill the process, and then dying of it.

Invariants:
- A signal is caught only while the host leaves it at its default. The host sees that default
  all along, and whatever it sets takes our handler's place.
- The shutdown runs on a thread of its own, never in the handler. So it starts though the main
  thread waits in a C call, such as a collective, where no Python handler can run. The main thread
  stops at its next line, or as soon as it holds none of the library's locks.
- A forked child never has our handlers while it can take these signals.
"""

import _thread
import contextlib
import ctypes
import faulthandler
import functools
import multiprocessing.util
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from asyncmon._runtime import endings, lifecycle, masks, native, patching, scheduler
from asyncmon._runtime.backlog import local
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.signal_bell import Bell
from asyncmon._runtime.threads import Thread, is_ours, start_thread

_LONGEST_DELAY = lifecycle.EXIT_TIMEOUT + 3  # seconds from the signal to the death

_SIGNAL_PATIENCE = 0.1  # seconds that a fork waits for a signal that is being delivered
_NONE_OF_OURS = -1  # in the place of a handler's address
_ENDING = () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGHUP)

_builtin: Any = sys.modules["_signal"]  # which `signal` looks its functions up in at each call
_exit = os._exit
_interrupt_main = _thread.interrupt_main
set_handler = _builtin.signal
get_handler = _builtin.getsignal
_register: Any = getattr(faulthandler, "register", None)
_unregister: Any = getattr(faulthandler, "unregister", None)

# Unlike the signal module, these see handlers that C code has set, and work on any thread.
get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_PendingCall = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, _PendingCall, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)

_for_main_thread: deque[Callable[[], object]] = deque()
_owners: dict[object, float | None] = {}  # with the time that each wants for the shutdown
_catches: dict[int, "_Catch"] = {}  # by the signal's number
_patches = patching.Patches()
_masks_before_fork: dict[int, set[int]] = {}  # by the thread that forks
_dying = native.Lock()  # whoever begins the shutdown takes it, for good


def on_main_thread(function: Callable[[], object]) -> None:
    """Call it there: now, or when that thread next runs Python. Only it can set a handler."""
    if is_main_thread():
        function()
    else:
        _for_main_thread.append(function)
        _add_pending_call(_run_for_main_thread, None)


@_PendingCall  # type: ignore[untyped-decorator]
def _run_for_main_thread(unused: object) -> int:
    while _for_main_thread:
        _for_main_thread.popleft()()
    return 0


def catch(owner: object, timeout: float | None = None) -> None:
    """On the main thread: until `release(owner)`, SIGTERM and SIGHUP run the shutdown first.

    That gets the usual time, unless all owners give a `timeout`.
    """
    if not _ENDING or not is_main_thread():
        return
    _owners[owner] = timeout
    if not _patches:
        hide_handler(_on_signal, _patches)
        _patches.wrap(_builtin, "signal", _stepping_aside)
        _patches.wrap(_thread, "interrupt_main", _sparing_ours)
        _patches.wrap(faulthandler, "register", _stepping_aside)
        _patches.wrap(faulthandler, "unregister", _stepping_aside)
        _patches.wrap(multiprocessing.util, "spawnv_passfds", _unless_signalled)
    for number in _ENDING:
        _catches.setdefault(number, _Catch(number)).arm()


def release(owner: object) -> None:
    """Undo `catch(owner)`. If the signal has come, this never returns."""
    if _dying.locked():
        _wait_for_death()
    _owners.pop(owner, None)
    if not _owners and _catches and is_main_thread():
        _release_all()


def is_at_default(number: int) -> bool:
    """Whether nobody has set a handler, in Python or in C."""
    return bool(get_c_handler(number) == signal.SIG_DFL)


def catches_sigterm() -> bool:
    return signal.SIGTERM in _catches and _catches[signal.SIGTERM].is_armed()


def tell_of_sigterm(descriptor: int | None) -> None:
    """Have SIGTERM write to this at once, for another process that then calls for `terminate`.

    Unlike our threads, that process can act while a C call keeps the GIL. None undoes it.
    """
    if (caught := _catches.get(signal.SIGTERM)) is not None:
        caught.ring_at(descriptor)


def terminate(number: int) -> None:
    """From any thread: begin the shutdown, after which the process dies of this signal."""
    if not _dying.acquire(blocking=False):
        return
    endings.note_process_end(endings.Outcome("terminated", signal=signal.Signals(number).name))
    die = functools.partial(_die, number)
    scheduler.call_later(_LONGEST_DELAY, die)
    error = start_thread("asyncmon-shutdown", functools.partial(_shut_down_and, die))
    if error is not None:
        die()


def shut_down_aside(outcome: endings.Outcome) -> None:
    """Run the shutdown on another thread, and wait for it.

    It is for a caller that may be anywhere, even in a signal handler, and then ends the process.
    """
    if not is_main_thread() and not _stop_main_thread():
        return  # the program must not go on meanwhile
    endings.note_process_end(outcome)
    with contextlib.suppress(RuntimeError):
        Thread("asyncmon-shutdown", lifecycle.shut_down).join(_LONGEST_DELAY)


def _stop_main_thread() -> bool:
    if not catches_sigterm() or not _dying.acquire(blocking=False):
        return False
    _interrupt_main(signal.SIGTERM)
    return True


class _Catch:
    """Our two handlers of one signal. That in C rings a bell, and then calls that in Python."""

    def __init__(self, number: int) -> None:
        self._number = number
        self.lock = native.RLock()  # against the bell's thread
        self._bell: Bell | None = None
        self._elsewhere: int | None = None  # a descriptor that stands in for the bell
        self._c_handler: int | None = _NONE_OF_OURS  # None while it changes

    def arm(self) -> None:
        self._change(self._arm)

    def disarm(self) -> None:
        self._change(self._disarm)

    def is_armed(self) -> bool:
        """Whether ours are in place, with no handler of the host's over them, in Python or in C."""
        is_on_top = self._c_handler in (None, get_c_handler(self._number))
        return is_on_top and get_handler(self._number) is _on_signal

    def is_on_its_way(self) -> bool:
        """Whether the signal has come, and is not yet acted on. Ask with it blocked."""
        is_pending = self._number in signal.sigpending()
        is_ringing = self._bell is not None and self._bell.is_ringing()
        return self.is_armed() and (is_pending or is_ringing)

    def ring_at(self, descriptor: int | None) -> None:
        self._elsewhere = descriptor
        self._connect()

    def close(self) -> None:
        self.disarm()
        if self._bell is not None:
            self._bell.close()

    def _change(self, change: Callable[[], None]) -> None:
        # Python and faulthandler both lose a signal that comes while its handler is swapped.
        with self.lock:
            masks.call_blocking([self._number], change)

    def _arm(self) -> None:
        if not is_at_default(self._number):
            return
        self._c_handler = None
        set_handler(self._number, _on_signal)
        with contextlib.suppress(OSError, RuntimeError):  # out of descriptors, or of threads
            self._bell = self._bell or Bell(self._on_ring, self._connect)
        self._connect()

    def _disarm(self) -> None:
        if self.is_armed():
            self._c_handler = None
            _unregister(self._number)
            set_handler(self._number, _builtin.SIG_DFL)
            self._c_handler = _NONE_OF_OURS

    def _connect(self) -> None:
        with self.lock:
            descriptor = self._elsewhere
            if not descriptor and self._bell is not None:
                descriptor = self._bell.button
            if descriptor and self.is_armed():
                self._c_handler = None
                # Only faulthandler has a handler in C that writes to a descriptor of our choice.
                _register(self._number, descriptor, all_threads=False, chain=True)
                self._c_handler = get_c_handler(self._number)

    def _on_ring(self) -> None:
        if get_handler(self._number) is _on_signal:
            terminate(self._number)


def _on_signal(number: int, frame: FrameType | None) -> None:
    if lifecycle.exited and not _dying.locked():
        _die(number)
    terminate(number)
    backlog = local.backlog
    if backlog.busy or backlog.has_work():
        backlog.call_later(_wait_for_death_when_done)
    else:
        _wait_for_death()


def _wait_for_death_when_done() -> None:
    """Windows that this thread has closed are on its backlog, where no other can get them."""
    backlog = local.backlog
    waiting = [*backlog.events, *backlog.later]
    if any(argument is not _wait_for_death_when_done for _, argument, _ in waiting):
        local.backlog.call_later(_wait_for_death_when_done)
    else:
        _wait_for_death()


def hide_handler(ours: object, patches: patching.Patches) -> None:
    """Have `signal.getsignal` give the default in its place."""

    def hiding(getsignal: patching.Function, number: int) -> object:
        handler = getsignal(number)
        return _builtin.SIG_DFL if handler is ours else handler

    patches.wrap(_builtin, "getsignal", hiding)


def _sparing_ours(interrupt_main: patching.Function, number: int = signal.SIGINT) -> None:
    """It imitates a signal, which does nothing where the host has set no handler."""
    if number not in _catches or not _catches[number].is_armed():
        interrupt_main(number)


def _unless_signalled(spawn: patching.Function, *args: Any) -> object:
    masks.call_blocking(_ENDING, _stop_if_signalled)
    return spawn(*args)


def _stepping_aside(original: patching.Function, *args: Any, **options: Any) -> object:
    """Around a call with which the host sets a handler, or puts the default back."""
    number = args[0] if args else options.get("signum")
    caught = _catches.get(number) if isinstance(number, int) else None
    if caught is None or not is_main_thread():
        return original(*args, **options)
    try:
        caught.disarm()
        replaced = original(*args, **options)
    finally:
        caught.arm()
    return _builtin.SIG_DFL if replaced is _on_signal else replaced


def is_main_thread() -> bool:
    """Ask the signal module, as gevent changes what `threading` says."""
    try:
        set_handler(signal.SIGINT, None)  # it checks the thread before it refuses the handler
    except TypeError:
        return True
    except ValueError:
        pass
    return False


def main_thread_id() -> int:
    """Under gevent, only that thread itself can tell."""
    return native.get_ident() if is_main_thread() else threading.main_thread().ident or 0


def _release_all() -> None:
    for number in list(_catches):
        _catches[number].close()
        del _catches[number]
    if any(get_handler(number) is _on_signal for number in _ENDING):
        return  # it cannot be taken from under the host's handler in C, so it stays hidden
    _patches.undo()


def _shut_down_and(die: Callable[[], NoReturn]) -> None:
    try:
        timeouts = [timeout or lifecycle.EXIT_TIMEOUT for timeout in list(_owners.values())]
        lifecycle.shut_down(max(timeouts, default=None))
    finally:
        die()


def _wait_for_death() -> None:
    deadline = Deadline(_LONGEST_DELAY + 1)
    while deadline.left:
        with contextlib.suppress(BaseException):  # another signal's handler must not revive it
            native.sleep(deadline.left or 0)
    _die(signal.Signals[endings.of_process().signal or "SIGTERM"])


def _die(number: int) -> NoReturn:
    _set_c_handler(number, signal.SIG_DFL)
    masks.set_to(())
    signal.raise_signal(number)
    _exit(128 + number)  # a container's first process is immune to the signal


def _before_fork() -> None:
    if _catches:
        before = masks.current()
        if not before.issuperset(_ENDING):
            _masks_before_fork[native.get_ident()] = before
            masks.set_to(before.union(_ENDING))
    _stop_if_signalled()


def _stop_if_signalled() -> None:
    """Before a child is started: never return if the signal has come.

    A signal to the whole group kills a pool's workers too, which the pool must not replace.
    """
    if not _catches or is_ours():
        return
    deadline = Deadline(_SIGNAL_PATIENCE)
    while deadline.left and any(caught.is_on_its_way() for caught in list(_catches.values())):
        native.sleep(0.001)
    if _dying.locked():
        _wait_for_death()


def _restore_mask() -> None:
    if (before := _masks_before_fork.pop(native.get_ident(), None)) is not None:
        masks.set_to(before)


def _in_child() -> None:
    global _dying
    _dying = native.Lock()
    _owners.clear()
    _for_main_thread.clear()
    for caught in _catches.values():
        caught.lock = native.RLock()
    _release_all()
    _restore_mask()
    _masks_before_fork.clear()


lifecycle.around_fork(_before_fork, _restore_mask)
# Once the core is reset, as it lets in the signals that were held back during the fork.
lifecycle.after_fork(lifecycle.Layer.FEATURES, _in_child)
