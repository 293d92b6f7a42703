"""Telling a listener when each turn of an asyncio, uvloop or trio loop begins and ends.

A turn is one callback, or one step of a task from one suspension to the next. A thread's listeners
are changed and called only on that thread.
"""

import asyncio
import contextvars
from threading import get_ident
from typing import Any, Protocol

from asyncmon._probes.in_flight import context_of
from asyncmon._runtime.loops import Task, current_loop, current_task
from asyncmon.testing._guards.patches import Function, Patches, Wrap, installed

Turn = Any  # an asyncio handle, a callback on uvloop, or a task


class Listener(Protocol):
    def begin_turn(self, turn: Turn) -> None:
        """It must end a turn that is still open."""

    def end_turn(self) -> None:
        """It may be called when no turn is open."""


listeners: dict[int, tuple[Any, ...]] = {}  # each thread's `Listener`s


def add_listener(listener: Listener) -> None:
    """Call it around each turn on this thread from now on."""
    _patches.acquire()
    listeners[get_ident()] = (*listeners.get(get_ident(), ()), listener)


def join_turn(listener: Listener) -> None:
    """Tell a new listener of the rest of the calling turn, if this is one."""
    if (loop := current_loop()) is not None and (task := current_task()) is not None:
        loop.call_soon(lambda: None)  # no hook ends this turn, so start another soon
        listener.begin_turn(task)


def remove_listener(listener: Listener, thread_id: int) -> None:
    if others := tuple(each for each in listeners.pop(thread_id) if each is not listener):
        listeners[thread_id] = others
    _patches.release()


def _install(wrap: Wrap) -> None:
    wrap(asyncio.Handle, "_run", _around_handle)
    if uvloop := installed("uvloop"):
        # Its handles are compiled, so each callback is wrapped as it is scheduled.
        for name in ("call_soon", "call_soon_threadsafe"):
            wrap(uvloop.Loop, name, _around_scheduling)
        for name in ("call_later", "add_reader", "add_writer"):  # `call_at` calls `call_later`
            wrap(uvloop.Loop, name, _around_scheduling_with_condition)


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
    return lambda loop, callback, *args, **options: schedule(
        loop, run_callback, callback, *args, **options
    )


def _around_scheduling_with_condition(schedule: Function) -> Function:
    return lambda loop, delay, callback, *args, **options: schedule(
        loop, delay, run_callback, callback, *args, **options
    )


def run_callback(callback: Function, *args: Any) -> None:
    __tracebackhide__ = True
    listening = listeners.get(get_ident(), ())
    for listener in listening:
        listener.begin_turn(callback)
    try:
        callback(*args)
    finally:
        for listener in listening:
            listener.end_turn()


class _TrioInstrument:
    def before_task_step(self, task: Task) -> None:
        for listener in listeners.get(get_ident(), ()):
            listener.begin_turn(task)

    def after_task_step(self, task: Task) -> None:
        for listener in listeners.get(get_ident(), ()):
            listener.end_turn()


_patches = Patches(_install, _TrioInstrument())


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
    return contextvars.copy_context() if callable(turn) else context_of(turn)
