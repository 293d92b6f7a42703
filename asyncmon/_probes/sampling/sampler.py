"""The process's one sampler, and its subscribers.

Invariants:
- All of a `Recording` is used under `_lock`, except for what the signal's handler adds.
- A window holds no frame of the program's, and so keeps none of its objects alive.
"""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import NamedTuple

from asyncmon._core import Core
from asyncmon._events.event import Event
from asyncmon._events.names import STACKS_EVENT
from asyncmon._probes.sampling.recording import Recording, warn_of
from asyncmon._probes.sampling.timers import Timers
from asyncmon._probes.sampling.window import StackWindow, as_json
from asyncmon._runtime import clock, endings, native
from asyncmon._runtime.lifecycle import Layer, after_fork

# Windows of different processes are matched by their times, so no frozen or set clock moves them.
_WALL_OFFSET_NS = time.time_ns() - clock.real_ns()
_POLL = 0.05
_PATIENCE = 2.0  # seconds for a look that is going on


class Subscription(NamedTuple):
    core: Core
    interval_ns: int
    wants: Callable[[StackWindow], bool]
    is_lazy: bool = False  # there is to be no thread until the process computes


_lock = native.RLock()
_timers = Timers()
_subscriptions: dict[object, Subscription] = {}
_recording: Recording | None = None


def subscribe(owner: object, subscription: Subscription) -> None:
    """Its bus gets the windows from now until `unsubscribe`, each once."""
    with _in_turn():
        _log_window()
        _subscriptions[owner] = subscription
        _follow_subscriptions()


def unsubscribe(owner: object, in_background: bool = False) -> None:
    with _in_turn():
        try:
            if owner in _subscriptions:
                _log_window(in_background)
        finally:
            _subscriptions.pop(owner, None)
            _follow_subscriptions()


def start_looking() -> None:
    """Begin now, whatever a lazy subscription says."""
    if (recording := _recording) is not None:
        recording.start_looking()


def log_window() -> None:
    """Close the open window, and log it."""
    with _in_turn():
        _log_window(in_background=True)


def event_of(window: StackWindow, core: Core) -> Event:
    return core.own_event(STACKS_EVENT, json.loads(as_json(window)), Context())


def wall_ns() -> int:
    """The time by which windows are matched."""
    return clock.real_ns() + _WALL_OFFSET_NS


def _follow_subscriptions() -> None:
    global _recording
    subscriptions = list(_subscriptions.values())
    _timers.watch(tuple(dict.fromkeys(one.core for one in subscriptions)))
    interval_ns = min((one.interval_ns for one in subscriptions), default=None)
    if _recording is not None and _recording.interval_ns != interval_ns:
        _recording.stop()
        _recording = None
    if _recording is None and interval_ns is not None:
        _recording = Recording(
            interval_ns, _timers, _lock, functools.partial(_log_window, in_background=True)
        )
        _recording.start()
    if _recording is not None and not all(one.is_lazy for one in subscriptions):
        _recording.start_looking()


def _log_window(in_background: bool = False) -> None:
    # Closing it may take long, as this thread waits for the GIL after each file that it reads.
    ending = wall_ns(), _timers.step()
    try:
        window = None if _recording is None else _recording.close_window()
    except Exception as error:
        warn_of(error)
        return
    if window is None:
        return
    for core in {one.core for one in list(_subscriptions.values()) if one.wants(window)}:
        event = event_of(window, core)
        event.time_ns, event.step = ending
        if in_background:
            core.publish_later([event])
        else:
            core.publish(event)


@contextlib.contextmanager
def _in_turn() -> Iterator[None]:
    """A thread that a signal has stopped for good may hold the lock."""
    deadline = clock.Deadline(_PATIENCE)
    while not (has_lock := _lock.acquire(timeout=_POLL)):
        if endings.is_sudden() or not deadline.left:
            break
    try:
        yield
    finally:
        if has_lock:
            _lock.release()


def _reset_in_child() -> None:
    global _lock, _recording
    _lock = native.RLock()
    _recording = None
    _subscriptions.clear()
    _timers.watch(())
    _timers.take_timed_out()


after_fork(Layer.FEATURES, _reset_in_child)
