"""What is noted about a timed block while something watches: where it runs, and inside what.

Invariant: the context variable is set when a block begins, and never reset. So it may point to a
block that has ended, and readers follow `previous` from there. That is why a block may end in any
task or thread. A block's self time runs while it has no children running.
"""

import gc
import inspect
import sys
from contextvars import Context, ContextVar, copy_context
from threading import get_ident
from types import FrameType
from typing import Literal

import msgspec

from asyncmon._metrics.samples import Path
from asyncmon._runtime.loops import Task, current_task

# "place": the thread, task and context. "location": the line. "nesting": the parent.
Detail = Literal["place", "location", "nesting"]

MAX_DEPTH = 32
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

_is_collecting = False


class Block(msgspec.Struct, eq=False):
    """One use of a timer. Times are readings of `clock.now_ns`."""

    name: str
    start: int
    alone_since: int
    previous: "Block | None" = (
        None  # in its context; the parent, unless it is in a paused generator
    )
    parent: "Block | None" = None
    path: Path | None = None
    children: int = 0
    self_ns: int = 0
    has_ended: bool = False
    generator: tuple[FrameType, object] | None = None  # that it is in, with who ran that
    thread_id: int | None = None
    task: Task | None = None
    context: Context | None = None
    location: str | None = None
    timer: object = None  # kept with a location, so that a block which is left behind still shows
    span_id: int | None = None


class Blocks:
    """One bus's watchers, and the details that they ask timers to note."""

    __slots__ = ("_current", "_locations", "_nesting", "_places", "_watchers", "is_watched")

    def __init__(self) -> None:
        self._current: ContextVar[Block | None] = ContextVar("asyncmon_block", default=None)
        self._watchers: dict[object, tuple[Detail, ...]] = {}
        self._update()

    def watch(self, watcher: object, *details: Detail) -> None:
        """Have timers note these details, until `unwatch`."""
        if "nesting" in details and sys.version_info < (3, 12):
            _follow_collections()
        self._watchers[watcher] = details
        self._update()

    def unwatch(self, watcher: object) -> None:
        self._watchers.pop(watcher, None)
        self._update()

    def unwatch_all(self) -> None:
        self._watchers.clear()
        self._update()

    def begin(self, timer: object, name: str, start: int, frame: FrameType) -> Block:
        """`frame` is the one that enters the timer."""
        block = Block(name, start, start)
        if self._places:
            block.thread_id, block.task, block.context = get_ident(), current_task(), copy_context()
            if self._locations:
                block.location, block.timer = _location(frame), timer
        if not self._nesting:
            return block
        parent = self._current.get()
        while parent is not None and parent.has_ended:
            parent = parent.previous
        block.previous = parent
        if parent is not None and parent.generator is not None:
            parent = _outside_paused_generators(parent, frame)
        if frame.f_code.co_flags & _GENERATOR and not _is_context_manager(frame):
            block.generator = frame, _runner()
        if not _is_collecting:
            self._current.set(block)
        if parent is None:
            block.path = (name,)
        else:
            above = parent.path or ()
            block.parent, block.path = parent, (*above[: MAX_DEPTH - 1], name)
            if not parent.children:
                parent.self_ns += start - parent.alone_since
            parent.children += 1
        return block

    def _update(self) -> None:
        details = {detail for each in list(self._watchers.values()) for detail in each}
        self._locations, self._nesting = "location" in details, "nesting" in details
        self._places = self._locations or "place" in details
        self.is_watched = bool(details)


def end(block: Block, now: int) -> None:
    """Settle its self time and its parent's, and let go of all that it holds."""
    block.has_ended = True
    if not block.children:
        block.self_ns += now - block.alone_since
    if (parent := block.parent) is not None:
        parent.children -= 1
        parent.alone_since = now
    previous = block.previous
    while previous is not None and previous.has_ended:
        previous = previous.previous
    block.previous = previous
    block.parent = block.generator = block.task = block.context = block.timer = None


def _runner() -> object:
    return current_task() or get_ident()


def _is_context_manager(generator: FrameType) -> bool:
    """Whether it yields to a `with` block's body, which then does run inside its timer."""
    caller = generator.f_back
    return caller is not None and caller.f_globals.get("__name__") == "contextlib"


def _outside_paused_generators(block: Block | None, frame: FrameType) -> Block | None:
    """A generator shares its caller's context, but what the caller does is not inside it."""
    runner, stack = _runner(), set()
    caller: FrameType | None = frame
    while caller is not None:
        stack.add(caller)
        caller = caller.f_back
    while block is not None:
        generator = block.generator
        is_paused = generator is not None and generator[1] == runner and generator[0] not in stack
        if not (is_paused or block.has_ended):
            return block
        block = block.previous
    return None


def _location(frame: FrameType) -> str:
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(
        ("asyncmon.", "contextlib")
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _follow_collections() -> None:
    """Python 3.11 crashes if a finalizer sets a context variable in the middle of another `set`."""
    if _collection_begins not in gc.callbacks:
        gc.callbacks.insert(0, _collection_begins)


def _collection_begins(phase: str, info: object) -> None:
    global _is_collecting
    if phase == "start":
        _is_collecting = True
    else:
        gc.callbacks.append(_collection_ends)  # so that it comes after the host's own callbacks


def _collection_ends(phase: str, info: object) -> None:
    global _is_collecting
    gc.callbacks.remove(_collection_ends)
    _is_collecting = phase == "start"
