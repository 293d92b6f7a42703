"""The event of one timed block, for those who name `asyncmon.span`."""

import itertools
import os
import threading
import weakref
from contextvars import Context
from typing import NamedTuple

from asyncmon._events.event import Event
from asyncmon._events.names import SPAN_EVENT
from asyncmon._events.router import Router
from asyncmon._metrics.series.labels import LabelKey
from asyncmon._metrics.timers.blocks import MAX_DEPTH, Block
from asyncmon._runtime import clock
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import task_name


class Ancestor(NamedTuple):
    """A block that was still running when one inside it ended."""

    id: int
    name: str
    start_ns: int
    origin: Context | None
    parent_id: int | None


_around: weakref.WeakKeyDictionary[Event, list[Ancestor]] = weakref.WeakKeyDictionary()


def span_event(
    router: Router,
    block: Block,
    labels: LabelKey,
    seconds: float,
    error: type | None,
    failure: str | None,
) -> Event:
    """The event of a block. Make it before `blocks.end` lets go of the details."""
    thread = threading.current_thread()
    task = block.task
    data = {
        "timer": block.name,
        "labels": dict(labels),
        "start_ns": clock.to_wall(block.start),
        "duration": seconds,
        "error": None if error is None else error.__qualname__,
        "failed": failure is not None,
        "thread": thread.name if thread.ident == block.thread_id else None,
        "thread_id": block.thread_id,
        "task": None if task is None else task_name(task),
        "task_id": None if task is None else id(task),
        "span_id": _id_of(block),
        "parent_id": _parent_id(block),
    }
    event = router.plain_event(SPAN_EVENT, data, block.context)
    if block.parent is not None:
        _around[event] = _ancestors(block)
    return event


def ancestors_of(span: Event) -> list[Ancestor]:
    """The blocks around a span that had not ended when it did, from its parent outwards."""
    return _around.get(span, [])


def _ancestors(block: Block) -> list[Ancestor]:
    found: list[Ancestor] = []
    above = block.parent
    while above is not None and not above.has_ended and len(found) < MAX_DEPTH:
        start_ns = clock.to_wall(above.start)
        parent_id = _parent_id(above)
        found.append(Ancestor(_id_of(above), above.name, start_ns, above.context, parent_id))
        above = above.parent
    return found


def _id_of(block: Block) -> int:
    new = next(_ids)  # first, so that no other thread can run between the check and the store
    if block.span_id is None:
        block.span_id = new
    return block.span_id


def _parent_id(block: Block) -> int | None:
    parent = block.parent
    return None if parent is None else _id_of(parent)


def _start_ids() -> None:
    """Start at random, so that processes differ, but low enough for JSON parsers to be exact."""
    global _ids
    _ids = itertools.count(int.from_bytes(os.urandom(7)) >> 4 | 1)


_ids = itertools.count()
_start_ids()
after_fork(Layer.METRICS, _start_ids)
