"""Telling a listener when each turn of an asyncio, uvloop or trio loop begins and ends.

A turn is one callback, or one step of a task from one suspension to the next. Each watch has a
listener for each thread, which is made and called only on that thread.
"""

import asyncio
import contextvars
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from asyncmon._probes.tasks import context_of
from asyncmon._runtime import native
from asyncmon._runtime.loops import Task, current_loop, current_task
from asyncmon._runtime.patching import Function, Undo, replace
from asyncmon._runtime.threads import is_ours
from asyncmon.testing._guards.patches import Patches, installed

Turn = Any  # an asyncio handle, a callback on uvloop, or a task


class Listener(Protocol):
    @property
    def turn(self) -> Turn | None:
        """The one that is open."""

    def begin_turn(self, turn: Turn) -> None:
        """It must end a turn that is still open."""

    def end_turn(self) -> None:
        """It may be called when no turn is open."""

    def pause(self) -> None:
        """Leave out the time from now until `resume`, or until this turn ends. Pauses may nest."""

    def resume(self) -> None:
        """It may be called in a later turn than `pause`."""


class Watch(Protocol):
    def new_listener(self) -> Listener:
        """One for the calling thread."""


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.watches: tuple[Watch, ...] = ()
        self.listeners: tuple[Listener, ...] = ()  # one for each of those


_watches: tuple[Watch, ...] = ()
_watches_lock = native.RLock()  # for those who replace them
_this_thread = _ThisThread()


def add_watch(watch: Watch) -> None:
    """Have its listeners called around each turn of every thread from now on."""
    global _watches
    _patches.acquire()
    with _watches_lock:
        _watches = (*_watches, watch)


def remove_watch(watch: Watch) -> None:
    global _watches
    with _watches_lock:
        _watches = tuple(other for other in _watches if other is not watch)
    _patches.release()


def listeners_here() -> tuple[Listener, ...]:
    """The calling thread's. A loop on one of asyncmon's own threads holds up nobody."""
    here = _this_thread
    watches = _watches
    if here.watches is not watches and not is_ours():
        known = dict(zip(here.watches, here.listeners, strict=True))
        listeners = tuple(known.get(watch) or watch.new_listener() for watch in watches)
        vars(here).update(watches=watches, listeners=listeners)  # so that Ctrl-C cannot part them
    return here.listeners


def join_turn(watch: Watch) -> None:
    """Tell a new watch of the rest of the calling turn, if this is one."""
    loop = current_loop()
    task = current_task()
    if loop is None or task is None or not listeners_here():
        return
    loop.call_soon(lambda: None)  # no hook ends this turn, so start another soon
    here = _this_thread
    here.listeners[here.watches.index(watch)].begin_turn(task)


def _install() -> Iterator[Undo]:
    yield replace(asyncio.Handle, "_run", _around_handle)
    if uvloop := installed("uvloop"):
        # Its handles are compiled, so each callback is wrapped as it is scheduled.
        for name in ("call_soon", "call_soon_threadsafe"):
            yield replace(uvloop.Loop, name, _around_scheduling)
        for name in ("call_later", "add_reader", "add_writer"):  # `call_at` calls `call_later`
            yield replace(uvloop.Loop, name, _around_scheduling_with_condition)


def _around_handle(run: Function) -> Function:
    def run_handle(handle: asyncio.Handle) -> None:
        listening = listeners_here()
        for listener in listening:
            listener.begin_turn(handle)
        try:
            run(handle)
        finally:
            for listener in listening:
                listener.end_turn()

    return run_handle


def _around_scheduling(schedule: Function) -> Function:
    def schedule_turn(loop: Any, callback: Function, *args: Any, **options: Any) -> Any:
        return schedule(loop, _UvloopTurn(callback), *args, **options)

    return schedule_turn


def _around_scheduling_with_condition(schedule: Function) -> Function:
    """For the methods that take a delay, or a file in its place, before the callback."""

    def schedule_turn(loop: Any, delay: Any, callback: Function, *args: Any, **options: Any) -> Any:
        return schedule(loop, delay, _UvloopTurn(callback), *args, **options)

    return schedule_turn


class _UvloopTurn:
    """Stands in for a callback, also in uvloop's messages and in the repr of its handle."""

    __slots__ = ("_callback",)

    def __init__(self, callback: Function) -> None:
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def __repr__(self) -> str:
        return repr(self._callback)

    def __str__(self) -> str:
        return str(self._callback)

    def run_callback(self, *args: Any) -> None:
        """`_probes/stacks.py` knows this function by its name."""
        __tracebackhide__ = True
        listening = listeners_here()
        for listener in listening:
            listener.begin_turn(self._callback)
        try:
            self._callback(*args)
        finally:
            for listener in listening:
                listener.end_turn()

    __call__ = run_callback


class _TrioTurns:
    """A trio instrument that tells the listeners of each step."""

    def before_task_step(self, task: Task) -> None:
        for listener in listeners_here():
            if not _holds_asyncio(task, listener):
                listener.begin_turn(task)

    def after_task_step(self, task: Task) -> None:
        for listener in listeners_here():
            if not _holds_asyncio(task, listener):
                listener.end_turn()


def _holds_asyncio(task: Task, listener: Listener) -> bool:
    """A run of trio inside an asyncio turn holds that loop all along, unless it is a guest."""
    turn = listener.turn
    is_asyncios = isinstance(turn, asyncio.Handle | asyncio.Task) or callable(turn)
    return is_asyncios and not task._runner.is_guest  # noqa: SLF001 (it has no getter)


_patches = Patches(_install, _TrioTurns())


def work_of(turn: Turn) -> Task | Function:
    """Its callback or its task. Ask as the turn begins, since a cancelled handle forgets it."""
    if isinstance(turn, asyncio.Handle):
        return turn._callback  # type: ignore[attr-defined]  # noqa: SLF001 (it has no getter)
    return turn


def runner_of(work: Task | Function) -> Task | Function:
    """The task that a turn's work advances, or else its callback."""
    owner = getattr(work, "__self__", None)
    return owner if isinstance(owner, asyncio.Task) else work


def context_in(turn: Turn) -> contextvars.Context:
    """The context of a turn that is ending."""
    if isinstance(turn, asyncio.Handle):  # which has a getter only from Python 3.12
        return turn._context  # type: ignore[attr-defined,no-any-return]  # noqa: SLF001
    if callable(turn):  # uvloop has entered its context already
        return contextvars.copy_context()
    return context_of(turn)
