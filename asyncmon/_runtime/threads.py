"""Starting the library's threads, and keeping them out of the host's way.

Invariant: our threads are the system's own, `threading` does not list them, and they take no
signal.
"""

import contextlib
import functools
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from asyncmon._runtime import clock, gate, masks, native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.closing import watch_closing
from asyncmon._runtime.lifecycle import Layer, after_fork, around_fork

_FORK_WARNING = r"This process .* is multi-threaded, use of fork"

# After a crash, faulthandler gives up at a thread that has been started and has not yet begun.
_MUST_SEE_BEGINNING = sys.version_info >= (3, 13)
_BEGINNING_PATIENCE = 0.1  # seconds

_PAUSE = 1e-4  # seconds; long enough for a thread to wake up and take the GIL
_FEWEST_PAUSES = 2  # the scheduler's turn, and that of a thread which it wakes
_LONGEST_WAY = 0.005  # seconds that `make_way` takes at most
_WAY_EVERY_NS = 25_000_000
_SOME_WORK_NS = 10_000  # other threads that use less CPU time in a pause are idle

_running: dict[int, "Thread"] = {}
_in_passing: set[int] = set()  # threads whose call `make_way` does not wait for
_ended_cpu_ns = [0]  # of our threads
_next_way_ns = 0


class Thread:
    """One of ours. Making it starts it, or raises `RuntimeError` if the system refuses."""

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        self.name = name
        self.is_alive = True
        self.cpu_clock: int | None = None
        self._until_ended = native.Lock()
        self._until_ended.acquire()
        self._until_begun = native.Lock()
        self._until_begun.acquire()
        _hide_from_threading()
        watch_closing()
        masks.spare_subprocesses()
        # A thread inherits its mask, so it has no moment without one.
        masks.call_deaf(lambda: native.start_new_thread(self._run, (target,)))
        if _MUST_SEE_BEGINNING and not is_ours():
            self._until_begun.acquire(True, _BEGINNING_PATIENCE)

    def join(self, timeout: float | None = None) -> None:
        limit = -1 if timeout is None else timeout
        if self.is_alive and self._until_ended.acquire(True, limit):
            self._until_ended.release()

    @functools.cached_property
    def stand_in(self) -> threading.Thread:
        return _StandIn(self)

    def _run(self, target: Callable[[], object]) -> None:
        if hasattr(time, "pthread_getcpuclockid"):
            self.cpu_clock = time.pthread_getcpuclockid(native.get_ident())
        _running[native.get_ident()] = self
        self._until_begun.release()
        try:
            target()
        finally:
            _ended_cpu_ns[0] += time.thread_time_ns()
            _running.pop(native.get_ident(), None)
            self.is_alive = False
            self._until_ended.release()


def start_thread(name: str, target: Callable[[], object]) -> RuntimeError | None:
    """Start a `Thread`, or return the error that prevents it."""
    try:
        Thread(name, target)
    except RuntimeError as error:
        return error
    return None


def start_for_host(name: str, target: Callable[[], object]) -> threading.Thread:
    """An ordinary daemon thread in this context, for work that the host waits for: its model."""
    thread = threading.Thread(target=copy_context().run, args=[target], name=name, daemon=True)
    thread.start()
    return thread


def thread_name(thread_id: int | None) -> str | None:
    """The name of one of our threads, or of the host's."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, thread in _running.copy().items():
        names[ident] = thread.name
    return names.get(thread_id)


def hosts_threads() -> dict[int, threading.Thread]:
    """`threading`'s own table, by id. Copy it to go through it; `enumerate` would take a lock."""
    active: dict[int, threading.Thread] = vars(threading)["_active"]
    return active


def native_id_of(thread_id: int) -> int | None:
    """The kernel's id of one of the host's threads, if `threading` knows of it."""
    return getattr(hosts_threads().get(thread_id), "native_id", None)


def is_host_single() -> bool:
    """Whether `threading` knows of only one thread."""
    return len(hosts_threads()) == 1


def is_ours(thread_id: int | None = None) -> bool:
    """Whether that thread, or else the calling one, is one of ours."""
    return (thread_id or native.get_ident()) in _running


def is_exiting() -> bool:
    """Whether the main thread has ended. Python 3.12.0 to 3.12.2 start no thread after that."""
    return not threading.main_thread().is_alive()


def call_in_passing(function: Callable[[], object]) -> None:
    """Like `gate.call_through`, but `make_way` pauses no longer for it."""
    _in_passing.add(native.get_ident())
    try:
        gate.call_through(function)
    finally:
        _in_passing.discard(native.get_ident())


def make_way() -> None:
    """From a busy thread of the host's: let ours have the GIL for as long as they use it.

    A thread that waits for the GIL asks for it only once it has been held for 5 ms on end. A busy
    event loop lets go of it at every turn, and takes it back before the other thread is awake. So
    ours would get it only by luck, every few seconds.
    """
    global _next_way_ns
    if clock.real_ns() < _next_way_ns or is_ours():
        return
    _next_way_ns = clock.real_ns() + _WAY_EVERY_NS
    deadline = Deadline(_LONGEST_WAY)
    pauses = 0
    while deadline.left:
        others_before = others_cpu_ns()
        native.sleep(_PAUSE)
        pauses += 1
        has_calls = not _in_passing.issuperset(gate.callers())
        is_at_work = has_calls and others_cpu_ns() - others_before > _SOME_WORK_NS
        if pauses >= _FEWEST_PAUSES and not is_at_work:
            return


def others_cpu_ns() -> int:
    """Of all the process's threads but the calling one."""
    return time.process_time_ns() - time.thread_time_ns()


def hosts_cpu_ns() -> int:
    """Of all the process's threads but ours, where the system tells those apart."""
    ours = _ended_cpu_ns[0]
    for thread in list(_running.values()):
        if thread.cpu_clock is not None:
            with contextlib.suppress(OSError):  # it has just ended
                ours += time.clock_gettime_ns(thread.cpu_clock)
    return time.process_time_ns() - ours


class _StandIn(threading.Thread):
    """What `threading.current_thread()` gives on one of our threads, as `logging` asks for it."""

    def __init__(self, current: Thread) -> None:
        super().__init__(name=current.name, daemon=True)
        self._ours = current
        self._ident = native.get_ident()
        self._native_id = threading.get_native_id()

    def is_alive(self) -> bool:
        return self._ours.is_alive

    def join(self, timeout: float | None = None) -> None:
        self._ours.join(timeout)


@functools.cache
def _hide_from_threading() -> None:
    """Have `threading` use our stand-ins. It would make a dummy for each, and list that."""

    def new(kind: type[threading.Thread]) -> threading.Thread:
        ours = _running.get(native.get_ident())
        return object.__new__(kind) if ours is None else ours.stand_in

    for kind in vars(threading)["_DummyThread"].__mro__:  # gevent puts a subclass in its place
        if kind.__name__ == "_DummyThread":
            kind.__new__ = staticmethod(new)


def _before_fork() -> None:
    gate.shut()
    if sys.version_info >= (3, 12):
        _hide_fork_warning(bool(_running) and threading.active_count() == 1)


def _hide_fork_warning(is_hidden: bool) -> None:
    """Python warns of a fork among threads, after our hooks have run. Ours are ready for it."""
    filters: Any = warnings.filters
    filters[:] = [rule for rule in filters if getattr(rule[1], "pattern", "") != _FORK_WARNING]
    if is_hidden:
        warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning)


def _in_child() -> None:
    _running.clear()
    _in_passing.clear()


around_fork(_before_fork, gate.reopen)
after_fork(Layer.RUNTIME, _in_child)
