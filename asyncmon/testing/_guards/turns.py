"""Telling a listener when each turn of an asyncio, uvloop or trio loop begins and ends.

A turn is one callback, or one step of a task from one suspension to the next. A thread's listeners
are changed and called only on that thread.
"""

import asyncio
import contextvars
from collections.abc import Iterator
from threading import get_ident
from typing import Any, Protocol

from asyncmon._probes.tasks import context_of
from asyncmon._runtime.loops import Task, current_loop, current_task
from asyncmon._runtime.patching import Function, Undo, replace
from asyncmon.testing._guards.patches import Patches, installed

Turn = Any  # an asyncio handle, a callback on uvloop, or a task


class Listener(Protocol):
    def begin_turn(self, turn: Turn) -> None:
        """It must end a turn that is still open."""

    def end_turn(self) -> None:
        """It may be called when no turn is open."""

    def pause(self) -> None:
        """Leave out the time from now until `resume`, or until this turn ends."""

    def resume(self) -> None:
        """It may be called in a later turn than `pause`."""


listeners: dict[int, tuple[Listener, ...]] = {}  # by thread


def add_listener(listener: Listener) -> None:
    """Call it around each turn on this thread from now on."""
    _patches.acquire()
    thread_id = get_ident()
    listeners[thread_id] = (*listeners.get(thread_id, ()), listener)


def join_turn(listener: Listener) -> None:
    """Tell a new listener of the rest of the calling turn, if this is one."""
    loop = current_loop()
    task = current_task()
    if loop is not None and task is not None:
        loop.call_soon(lambda: None)  # no hook ends this turn, so start another soon
        listener.begin_turn(task)


def remove_listener(listener: Listener, thread_id: int) -> None:
    others = tuple(other for other in listeners.pop(thread_id) if other is not listener)
    if others:
        listeners[thread_id] = others
    _patches.release()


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
        listening = listeners.get(get_ident(), ())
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
        return schedule(loop, run_callback, callback, *args, **options)

    return schedule_turn


def _around_scheduling_with_condition(schedule: Function) -> Function:
    """For the methods that take a delay, or a file in its place, before the callback."""

    def schedule_turn(loop: Any, delay: Any, callback: Function, *args: Any, **options: Any) -> Any:
        return schedule(loop, delay, run_callback, callback, *args, **options)

    return schedule_turn


def run_callback(callback: Function, *args: Any) -> None:
    """Run one turn on uvloop. `_probes/stacks.py` knows this function by its name."""
    __tracebackhide__ = True
    listening = listeners.get(get_ident(), ())
    for listener in listening:
        listener.begin_turn(callback)
    try:
        callback(*args)
    finally:
        for listener in listening:
            listener.end_turn()


class _TrioTurns:
    """A trio instrument that tells the listeners of each step."""

    def before_task_step(self, task: Task) -> None:
        for listener in listeners.get(get_ident(), ()):
            listener.begin_turn(task)

    def after_task_step(self, task: Task) -> None:
        for listener in listeners.get(get_ident(), ()):
            listener.end_turn()


_patches = Patches(_install, _TrioTurns())


def runner_of(turn: Turn) -> Task | Function:
    """The task that a turn advances, or else its callback."""
    if isinstance(turn, asyncio.Handle):
        turn = turn._callback  # type: ignore[attr-defined]  # noqa: SLF001 (it has no getter)
    owner = getattr(turn, "__self__", None)
    return owner if isinstance(owner, asyncio.Task) else turn


def context_in(turn: Turn) -> contextvars.Context:
    """The context of a turn that is ending."""
    if isinstance(turn, asyncio.Handle):  # which has a getter only from Python 3.12
        return turn._context  # type: ignore[attr-defined,no-any-return]  # noqa: SLF001
    if callable(turn):  # uvloop has entered its context already
        return contextvars.copy_context()
    return context_of(turn)
