"""Timing a block.

Invariant: a timer is in use exactly while it is a key of its series' `running`. `setdefault`
claims it and `pop` frees it, both atomically. A use that finds it taken runs on a twin, which is a
new timer of the same series.
"""

import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, TypeVar

import msgspec

from asyncmon._metrics.series.labels import LabelKey, Labels, label_key
from asyncmon._metrics.series.samples import TimedBlock
from asyncmon._metrics.timers import blocks
from asyncmon._metrics.timers.blocks import Block
from asyncmon._metrics.timers.decorate import decorate
from asyncmon._metrics.timers.failures import failure_name
from asyncmon._metrics.timers.spans import span_event
from asyncmon._metrics.timers.timed_series import TimedSeries
from asyncmon._runtime import clock
from asyncmon._runtime.clock import bare
from asyncmon._runtime.structs import with_plain_stores
from asyncmon._runtime.untraced import untraced
from asyncmon._runtime.warn import warn_once

F = TypeVar("F", bound=Callable[..., Any])

_GLOBALS = globals()


class _TimerExtras(msgspec.Struct):
    """What few timers need. It is kept apart, so that the others are quick to make and to end."""

    labels: dict[str, Any] | None = None  # for one use only
    final_labels: dict[str, Any] | None = None  # those of the last use
    overlaps: dict[FrameType, list["Timer"]] = {}  # twins, by the frame that entered each
    started: list["Timer | None"] = []  # the uses that `start` began, latest last; None is its own
    is_cancelled: bool = False  # its `with` block has yet to end


@with_plain_stores
class Timer(msgspec.Struct, eq=False, gc=False):  # a Struct is made fastest
    """Records the seconds that a block takes, however it ends, and the type of what it raises.

    Use it with `with` or `async with`, as a decorator, or with `start()` and `stop()`. Uses of one
    timer may overlap.
    """

    __module__ = "asyncmon"

    _series: TimedSeries = None  # type: ignore[assignment]
    _extras: _TimerExtras | None = None
    _block: Block | None = None  # only while something watches
    _elapsed: float = 0.0

    @property
    def elapsed(self) -> float:
        """Seconds so far or, after the block, in all."""
        start = self._series.running.get(self)
        if start is None:
            return self._elapsed
        return (clock.now_ns() - start) / 1e9

    @property
    def labels(self) -> dict[str, Any]:
        """The labels of the series that will get the sample. Change them until the block ends."""
        extras = self._need_extras()
        if extras.labels is None:
            if extras.final_labels is not None and self not in self._series.running:
                return extras.final_labels
            extras.labels = dict(self._series.cell.info.labels)
        return extras.labels

    @labels.setter
    def labels(self, labels: Labels | None) -> None:
        self._need_extras().labels = dict(label_key(labels))

    @untraced
    def start(self) -> "Timer":
        """Begin a block that `stop()` ends, as for callbacks that come in pairs. Pairs may nest."""
        twin = self._twin() if self in self._series.running else None
        self._need_extras().started.append(twin)
        (twin or self).__enter__()
        return self

    @untraced
    def stop(self) -> float:
        """End the block that the latest `start()` began, record it, and return its seconds.

        Raises `RuntimeError` if none is running.
        """
        latest: Timer = self._latest_started()
        seconds = latest._end(None, None)
        if seconds is None:
            raise RuntimeError(f"the timer {self._series.name!r} is not running; start() it first")
        return seconds

    def cancel(self) -> None:
        """Record nothing of the running block, or of the one that the latest `start()` began."""
        extras = self._need_extras()
        if extras.started:
            self._latest_started()._discard()
        elif self in self._series.running:  # it stays claimed, or its exit would end another use
            extras.is_cancelled = True
            self._end_block()

    @untraced
    def __enter__(self) -> "Timer":
        series = self._series
        start = bare.now_ns()
        try:
            if series.running.setdefault(self, start) is not start:
                return self._enter_again()
            if series.blocks.is_watched:
                self._block = series.blocks.begin(self, series.name, start, _GLOBALS)
        except BaseException:  # such as Ctrl-C, after which nobody calls `__exit__`
            if series is None:
                message = "get a Timer from timer(name) or stat.time(), not from Timer()"
                raise TypeError(message) from None
            if series.running.get(self) is start:
                del series.running[self]
            raise
        return self

    @untraced
    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        series = self._series
        block = self._block
        if kind is not None or self._extras is not None:
            self._end(kind, error)
            return
        if block is not None:
            if series.blocks.logs_spans:
                self._end(kind, error)
                return
            self._block = None
        try:  # the rest is what `_end` comes to in the usual case
            start = series.running.pop(self)
        except KeyError:  # cancelled: it began in the parent process, or in an earlier test
            return
        now = bare.now_ns()
        seconds = (now - start) / 1_000_000_000
        if seconds < 0.0:  # another thread switched clocks just now
            seconds = 0.0
        self._elapsed = seconds
        if block is None:
            series.cell.put(seconds)
        elif block.path is None:
            blocks.end(block, now)
            series.cell.put(seconds)
        else:
            self_time = blocks.end(block, now)
            series.cell.put(TimedBlock(seconds, block.path, self_time))

    async def __aenter__(self) -> "Timer":
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        """Time each call: a coroutine to its end, a generator from its first resume to its end."""
        return decorate(function, self._twin)

    def __reduce__(self) -> tuple[Any, ...]:
        labels = None if self._extras is None else self._extras.labels
        return _restore, (self._series, labels)

    def __copy__(self) -> "Timer":
        return self._twin()

    def __repr__(self) -> str:
        return f"<Timer of {self._series.name!r}, {self.elapsed:.6g} s>"

    # The rest is for the library.

    def _current_labels(self) -> LabelKey:
        series = self._series
        labels = None if self._extras is None else self._extras.labels
        if labels is None:
            return series.cell.info.labels
        try:
            return label_key(dict(labels))
        except (TypeError, ValueError) as error:  # raising here would hide the block's own result
            warn_once((Timer, series.name), f"a timer's labels were ignored: {error}")
            return series.cell.info.labels

    def _is_running_since(self, start: int) -> bool:
        is_cancelled = self._extras is not None and self._extras.is_cancelled
        return self._series.running.get(self) == start and not is_cancelled

    def _seconds_of_use(self, start: int) -> float:
        """Of the ended use that began then. If another has begun since, at most that long."""
        next_start = self._series.running.get(self)
        if next_start is None:
            return self._elapsed
        return (next_start - start) / 1e9

    def _end_unrecorded(self, error: BaseException | None) -> TimedBlock | None:
        """End its use, and return the sample instead of recording it. None if it was cancelled."""
        kept: list[float | TimedBlock] = []
        kind = None if error is None else type(error)
        self._end(kind, error, kept.append)
        if not kept:
            return None
        sample = kept[0]
        return sample if isinstance(sample, TimedBlock) else TimedBlock(sample)

    def _need_extras(self) -> _TimerExtras:
        # Made first, so that no other thread gets in between the check and the store.
        extras = _TimerExtras()
        if self._extras is None:
            self._extras = extras
        return self._extras

    def _latest_started(self) -> "Timer":
        started = self._need_extras().started
        twin = started.pop() if started else None
        return twin or self

    def _end_block(self) -> None:
        block = self._block
        self._block = None
        if block is not None:
            block.owner = None
            blocks.end(block, clock.now_ns())

    def _discard(self) -> None:
        self._end_block()
        if (extras := self._extras) is not None:
            self._series.has_moved |= extras.labels is not None
            extras.labels = None
            extras.is_cancelled = False
        self._series.running.pop(self, None)

    def _twin(self) -> "Timer":
        twin = Timer(self._series)
        extras = self._extras
        # Not the labels of a use in progress.
        if extras is not None and extras.labels is not None and self not in self._series.running:
            twin._extras = _TimerExtras(extras.labels.copy())
        return twin

    def _enter_again(self) -> "Timer":
        # The frame that holds the `with` will also leave it, from whatever task or thread.
        twins = self._need_extras().overlaps.setdefault(_user_frame(), [])
        twin = self._twin().__enter__()
        twins += (twin,)  # not `append`, a call after which Ctrl-C could land
        return twin

    def _leaving_twin(self, overlaps: dict[FrameType, list["Timer"]]) -> "Timer | None":
        """The overlapping use that is being left, or None if it is the timer's own."""
        frame = _user_frame()
        try:
            if frame not in overlaps and self not in self._series.running:
                frame, twins = overlaps.popitem()  # it was entered elsewhere, as by an ExitStack
            else:
                twins = overlaps.pop(frame)
        except KeyError:
            return None
        if len(twins) > 1:
            overlaps[frame] = twins
        return twins.pop() if twins else None

    def _end(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        keep: Callable[[Any], None] | None = None,  # takes the sample in the cell's place
    ) -> float | None:
        """All that `__exit__` may have to do. It returns the seconds, if a block ran."""
        series = self._series
        extras = self._extras
        block = self._block
        cell = series.cell
        if extras is not None:
            if extras.overlaps:
                twin = self._leaving_twin(extras.overlaps)
                if twin is not None:
                    return twin._end(kind, error)  # noqa: SLF001 (it is a `Timer` too)
            if extras.is_cancelled:
                self._discard()
                return None
            if extras.labels is not None and self in series.running:
                cell = series.family.cell(self._current_labels())
                if cell is not series.cell:
                    series.has_moved = True
                extras.final_labels = extras.labels
                extras.labels = None
        self._block = None
        start = series.running.pop(self, None)
        if start is None:
            return None
        now = bare.now_ns()
        seconds = (now - start) / 1_000_000_000 if now > start else 0.0
        self._elapsed = seconds
        failure = None if kind is None else failure_name(kind, error)
        record = keep or cell.put
        if block is None:
            record(seconds if failure is None else TimedBlock(seconds, error=failure))
            return seconds
        try:
            if error is not None and (on_error := series.blocks.on_error) is not None:
                on_error(series.name, error)
            # Before it counts as ended, or a child in another thread would find no parent.
            if block.thread_id is not None and series.blocks.logs_spans:
                router = series.router
                router.publish(span_event(router, block, cell.info.labels, seconds, kind, failure))
        finally:
            self_time = blocks.end(block, now)
            if block.path is None and failure is None:
                record(seconds)
            else:
                record(TimedBlock(seconds, block.path, self_time, failure))
        return seconds


def _restore(series: TimedSeries, labels: dict[str, Any] | None) -> Timer:
    if labels is None:
        return Timer(series)
    return Timer(series, _TimerExtras(labels))


def _user_frame() -> FrameType:
    """The frame that called into the timer."""
    frame = sys._getframe()
    while frame.f_globals is _GLOBALS and frame.f_back is not None:
        frame = frame.f_back
    return frame
