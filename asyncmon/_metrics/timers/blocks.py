"""What is noted about a timed block while something watches: where it runs, and inside what.

Invariant: the context variable is set when a block begins, and never reset. So it may point to a
block that has ended, and readers follow `previous` from there. That is why a block may end in any
task or thread. A block's self time runs while it has no children running.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from types import FrameType
from typing import Literal, Protocol

import msgspec

from asyncmon._metrics.series.samples import Path
from asyncmon._runtime.collector import is_collecting, watch_collections
from asyncmon._runtime.frames import is_our_frame, module_of
from asyncmon._runtime.loops import Task, current_task
from asyncmon._runtime.native import get_ident
from asyncmon._runtime.structs import with_plain_stores

# "place": the thread, task and context. "location": the line. "nesting": the parent.
# "spans": each block is logged as an event. "innermost": it can be asked for, by `innermost`.
Detail = Literal["place", "location", "nesting", "spans", "innermost"]

MAX_DEPTH = 32
_LINKING = frozenset({"nesting", "innermost"})
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = ("__enter__", "__aenter__")
# Python 3.11 crashes if a finalizer sets a context variable in the middle of another `set`.
_MAY_SET_IN_GC = sys.version_info >= (3, 12)


class _HoldingGenerator(msgspec.Struct):
    """A generator that holds a timed block."""

    frame: FrameType
    runner: object  # the task or thread that ran it when the block began


class Owner(Protocol):
    """Of a block and all that run inside it, as a request is."""

    def place(self, path: Path, seconds: float, self_time: float) -> Path:
        """One of them has ended. Return the path to record it with."""


@with_plain_stores
class Block(msgspec.Struct, eq=False, gc=False):  # `end` breaks the cycles that it is in
    """One use of a timer. Times are readings of `clock.now_ns`."""

    name: str
    start: int
    thread_id: int | None = None
    task: Task | None = None
    context: Context | None = None
    path: Path | None = None  # None unless timers nest
    previous: "Block | None" = None  # in its context: the parent, or one in a paused generator
    parent: "Block | None" = None
    paused: "list[Block] | None" = None  # those in generators, whose time it takes too
    children: int = 0  # that are running
    children_since: int = 0
    children_ns: int = 0  # the time in which at least one child ran
    has_ended: bool = False
    generator: _HoldingGenerator | None = None  # that it is in
    location: str | None = None
    timer: object = None  # kept with a location, so that a block which is left behind still shows
    span_id: int | None = None
    owner: Owner | None = None


class Blocks:
    """One bus's watchers, and the details that they ask timers to note."""

    __slots__ = (
        "_current",
        "_latest",
        "_links",
        "_locations",
        "_nesting",
        "_places",
        "_watchers",
        "has_linked",
        "is_watched",
        "logs_spans",
        "on_error",
    )

    def __init__(self) -> None:
        self._current: ContextVar[Block | None] = ContextVar("asyncmon_block", default=None)
        self._latest: dict[int, Block] = {}  # by thread, as another's context cannot be read
        self._watchers: dict[object, tuple[Detail, ...]] = {}
        self.has_linked = False
        self.on_error: Callable[[str, BaseException], object] | None = None
        """Told the name of each block that an exception ends."""
        self._update()

    def watch(self, watcher: object, *details: Detail) -> None:
        """Have timers note these details, until `unwatch`."""
        if not (_LINKING.isdisjoint(details) or self._links or _MAY_SET_IN_GC):
            watch_collections()  # by the first timer, another thread may be in one
        self._watchers[watcher] = details
        self._update()

    def unwatch(self, watcher: object) -> None:
        self._watchers.pop(watcher, None)
        self._update()

    def unwatch_all(self) -> None:
        self._watchers.clear()
        self._update()

    def begin(self, timer: object, name: str, start: int, timer_globals: object) -> Block:
        """Note the details of a block that begins.

        Call it straight from `Timer.__enter__`. `timer_globals` tells that class's frames.
        """
        if self._places:
            block = Block(name, start, get_ident(), current_task(), copy_context())
            if self._locations:
                block.location = _location(sys._getframe(2))
                block.timer = timer
        else:
            block = Block(name, start)
        if not self._links:
            return block
        parent = self._current.get()
        while parent is not None and parent.has_ended:
            parent = parent.previous
        block.previous = parent
        self.has_linked = True
        if _MAY_SET_IN_GC or not is_collecting():
            self._current.set(block)
        if block.thread_id is not None and block.task is None:
            self._latest[block.thread_id] = block
        if not self._nesting:
            return block
        frame = sys._getframe(2)
        if parent is not None and parent.generator is not None:
            parent, block.paused = _outside_paused_generators(parent, frame)
            for paused in block.paused:
                _begin_child(paused, start)
        if frame.f_code.co_flags & _GENERATOR or frame.f_globals is timer_globals:
            block.generator = _generator_at(frame, timer_globals)
        if parent is None:
            block.path = (name,)
            return block
        above = parent.path or ()
        if len(above) >= MAX_DEPTH:
            above = above[:-1]
        block.path = above + (name,)  # noqa: RUF005 (quicker than unpacking)
        block.parent = parent
        block.owner = parent.owner
        if not parent.children:  # `_begin_child`, without the call
            parent.children_since = start
        parent.children += 1
        return block

    def innermost(self, context: Context | None, thread_id: int = 0) -> str | None:
        """The name of the block that a task's context is in or, with None, a thread."""
        block = self._latest.get(thread_id) if context is None else context.get(self._current)
        block = _running_from(block)
        return None if block is None else block.name

    def owner_in(self, context: Context) -> Owner | None:
        block = _running_from(context.get(self._current))
        return None if block is None else block.owner

    def are_nested(self) -> bool:
        return self._nesting

    def _update(self) -> None:
        details: set[Detail] = set()
        for wanted in list(self._watchers.values()):
            details.update(wanted)
        self._locations = "location" in details
        self._nesting = "nesting" in details
        self._links = not _LINKING.isdisjoint(details)
        self._places = not details.isdisjoint(("location", "place", "innermost"))
        if "innermost" not in details:
            self._latest.clear()
        self.logs_spans = "spans" in details
        self.is_watched = bool(details)


def end(block: Block, now: int) -> float:
    """Settle its parent's time, let go of all that it holds, and return its self time."""
    block.has_ended = True
    parent = block.parent
    if parent is not None:
        block.parent = None
        parent.children -= 1  # `_end_child`, without the call
        if not parent.children:
            parent.children_ns += now - parent.children_since
    if block.paused is not None:
        for paused in block.paused:
            _end_child(paused, now)
        block.paused = None
    previous = block.previous
    while previous is not None and previous.has_ended:
        previous = previous.previous
        block.previous = previous
    block.generator = None
    block.task = None
    block.context = None
    block.timer = None
    alone_until = block.children_since if block.children else now
    alone = alone_until - block.start - block.children_ns
    self_time = alone / 1_000_000_000 if alone > 0 else 0.0
    if (owner := block.owner) is not None and block.path is not None:
        block.owner = None
        block.path = owner.place(block.path, max(now - block.start, 0) / 1_000_000_000, self_time)
    return self_time


def take_time_of(block: Block, others: list[Block]) -> None:
    """Have a block that has just begun count as a child of these too."""
    taken = block.paused or []
    for other in others:
        if other is not block.parent and other not in taken:
            _begin_child(other, block.start)
            taken.append(other)
    block.paused = taken


def _running_from(block: Block | None) -> Block | None:
    while block is not None and block.has_ended:
        block = block.previous
    return block


def _begin_child(parent: Block, now: int) -> None:
    if not parent.children:
        parent.children_since = now
    parent.children += 1


def _end_child(parent: Block, now: int) -> None:
    parent.children -= 1
    if not parent.children:
        parent.children_ns += now - parent.children_since


def _runner() -> object:
    return current_task() or get_ident()


def _generator_at(frame: FrameType, timer_globals: object) -> _HoldingGenerator | None:
    """The generator that holds the `with`, looking past the frames that only enter it."""
    while (caller := frame.f_back) is not None:
        code = frame.f_code
        if code.co_flags & _GENERATOR:
            # A context manager yields to a `with` block's body, which does run inside its timer.
            if caller.f_code.co_name not in _ENTERING:
                return _HoldingGenerator(frame, _runner())
        elif code.co_name not in _ENTERING and frame.f_globals is not timer_globals:
            break
        frame = caller
    return None


def _outside_paused_generators(
    block: Block | None, frame: FrameType
) -> tuple[Block | None, list[Block]]:
    """The nearest running block from this one outwards, and those in paused generators on the way.

    A generator shares its caller's context, but what the caller does is not inside it.
    """
    runner = _runner()
    stack = set()
    caller: FrameType | None = frame
    while caller is not None:
        stack.add(caller)
        caller = caller.f_back
    paused = []
    while block is not None:
        generator = block.generator
        if generator is not None and generator.runner == runner and generator.frame not in stack:
            paused.append(block)
        elif not block.has_ended:
            break
        block = block.previous
    return block, paused


def _location(frame: FrameType) -> str:
    """Of the code that entered the timer, whoever wrote that."""
    while frame.f_back is not None and (is_our_frame(frame) or module_of(frame) == "contextlib"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
