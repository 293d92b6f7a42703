"""Timing a block, and knowing which blocks are in flight."""

import sys
from collections.abc import Callable
from contextvars import Context, copy_context
from threading import current_thread, get_ident
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from asyncmon._events.matching import SPAN_EVENT
from asyncmon._metrics.decorate import decorate
from asyncmon._metrics.options import Labels, label_key
from asyncmon._metrics.window import gate
from asyncmon._runtime import clock
from asyncmon._runtime.clock import bare
from asyncmon._runtime.complaints import complain_once
from asyncmon._runtime.loops import Task, current_task, task_name
from asyncmon._runtime.untraced import untraced

if TYPE_CHECKING:
    from asyncmon._metrics.stat import Stat

F = TypeVar("F", bound=Callable[..., Any])
Place = tuple[int, Task | None, Context]  # the thread, task and context where a block began


class Timer:
    """Records the seconds that a block takes, however it ends.

    Use it with `with` or `async with`, or as a decorator. Uses of one timer may overlap.
    """

    __module__ = "asyncmon"
    __slots__ = (
        "_elapsed",
        "_final_labels",
        "_free",
        "_labels",
        "_overlaps",
        "_place",
        "_start",
        "_stat",
    )

    # `Stat.time` fills these in, which costs half of what an `__init__` would.
    _stat: "Stat"
    _free: bool  # deleting it is atomic, and claims the timer
    _labels: dict[str, Any] | None  # for one use only
    _overlaps: list[tuple[FrameType, "Timer"]] | None
    _place: Place | None  # noted only while something watches

    _start: int
    _elapsed: float
    _final_labels: dict[str, Any]

    @property
    def elapsed(self) -> float:
        """Seconds so far or, after the block, in all."""
        is_running = self in self._stat._flights
        return (
            (clock.now_ns() - self._start) / 1e9 if is_running else getattr(self, "_elapsed", 0.0)
        )

    @property
    def labels(self) -> dict[str, Any]:
        """The labels of the series that will get the sample. Change them until the block ends."""
        if self._labels is None:
            if hasattr(self, "_free") and hasattr(self, "_final_labels"):
                return self._final_labels
            self._labels = self._stat.labels
        return self._labels

    @labels.setter
    def labels(self, labels: Labels | None) -> None:
        self._labels = dict(label_key(labels))

    @untraced
    def __enter__(self) -> "Timer":
        try:
            del self._free
        except AttributeError:
            return self._enter_again()
        stat = self._stat
        if stat._registry.watched:
            self._place = get_ident(), current_task(), copy_context()
        self._start = bare.now_ns()
        stat._flights.add(self)
        return self

    @untraced
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        end = bare.now_ns()
        if self._overlaps and self._exit_again(kind):
            return
        stat = self._stat
        elapsed = (end - self._start) / 1_000_000_000  # quicker than by a float
        if elapsed < 0.0:  # another thread switched clocks just now
            elapsed = 0.0
        self._elapsed = elapsed
        try:
            stat._flights.remove(self)
        except KeyError:  # cancelled: it began in the parent process, or in an earlier test
            self._free, self._place = True, None
            return
        if self._labels is not None:
            stat = self._relabelled()
        if self._place is not None:
            if stat._registry.logs_spans:
                self._log_span(stat, self._place, kind)
            self._place = None
        self._free = True
        if len(stat._buffer) < stat._room:  # `stat.add`, without the call
            stat._buffer.append(elapsed)
        else:
            stat._put(elapsed)

    async def __aenter__(self) -> "Timer":
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        """Time each call: a coroutine to its end, a generator from its first resume to its end."""
        return decorate(function, self._twin)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._stat).time, (self._stat,), (None, {"_labels": self._labels})

    def __repr__(self) -> str:
        return f"<Timer of {self._stat.name!r}, {self.elapsed:.6g} s>"

    def _twin(self) -> "Timer":
        twin = self._stat.time()
        if self._labels is not None and hasattr(self, "_free"):  # not those of a use in progress
            twin._labels = self._labels.copy()
        return twin

    def _cancel(self) -> None:
        """End without a sample."""
        self._stat._flights.discard(self)

    def _enter_again(self) -> "Timer":
        if not hasattr(self, "_stat"):
            raise TypeError("get a Timer from timer(name) or stat.time(), not from Timer()")
        # The frame that holds the `with` will also leave it, from whatever task or thread.
        twin = self._twin()
        gate.read(self._overlap_list).append((_user_frame(), twin))
        return twin.__enter__()

    def _overlap_list(self) -> list[tuple[FrameType, "Timer"]]:
        if self._overlaps is None:
            self._overlaps = []
        return self._overlaps

    def _exit_again(self, kind: type[BaseException] | None) -> bool:
        """End the overlapping use that is being left. False if it is the timer's own."""
        frame, overlaps = _user_frame(), self._overlaps or []
        candidates = [each for each in overlaps.copy() if each[0] is frame]
        if not candidates and hasattr(self, "_free"):  # entered elsewhere, as by an ExitStack
            candidates = overlaps.copy()
        if candidates:
            overlaps.remove(candidates[-1])
            candidates[-1][1].__exit__(kind, None, None)
        return bool(candidates)

    def _relabelled(self) -> "Stat":
        self._final_labels, self._labels = self.labels, None
        try:
            key = label_key(self._final_labels)
            return self._stat if key == self._stat._key[1] else self._stat._family.series_for(key)
        except (TypeError, ValueError) as error:  # raising here would hide the block's own result
            complain_once((Timer, self._stat.name), f"a timer's labels were ignored: {error}")
            return self._stat

    def _log_span(self, stat: "Stat", place: Place, kind: type[BaseException] | None) -> None:
        router = stat._registry.router
        thread_id, task, context = place
        thread = current_thread()
        event = router.own_event(SPAN_EVENT, {})
        event._origin = context
        event._data = {
            "timer": stat.name,
            "labels": stat.labels,
            "start_ns": clock.to_wall(self._start),
            "duration": self._elapsed,
            "error": kind and kind.__qualname__,
            "thread": thread.name if thread.ident == thread_id else None,
            "thread_id": thread_id,
            "task": task and task_name(task),
            "task_id": task and id(task),
        }
        router.publish(event)


def _user_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_globals is globals() and frame.f_back is not None:
        frame = frame.f_back
    return frame
