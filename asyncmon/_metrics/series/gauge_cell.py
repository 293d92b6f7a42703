"""A gauge's state: a value that lasts from one change to the next.

Invariant: as in `cell`, but the buffer holds changes, as pairs of a time and a number. The time
is negative if the number is an increment. Sealing replays them, and makes each value that was held
a sample, weighted by the seconds that it lasted.
"""

import functools
import math
import struct
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, SupportsFloat

import msgspec

from asyncmon._metrics.series import tensors
from asyncmon._metrics.series.cell import Cell, Window
from asyncmon._metrics.series.samples import MAX_LOOSE, Aggregate, OnDevice, Part, joined, summarise
from asyncmon._metrics.series.unread import Readout, Unread
from asyncmon._numpy import Ints, np
from asyncmon._runtime import clock
from asyncmon._runtime.clock import bare
from asyncmon._runtime.untraced import untraced
from asyncmon._summary.numbers import as_float, pack
from asyncmon._summary.summary import of_arrays

# The weight of a value that lasted no time. It shows in the minimum and maximum, not in the mean.
INSTANT = 1e-30
# The sign of a change's time in the buffer.
_SET = 1
_ADD = -1
_FEW_CHANGES = 16
_NO_OVERFLOW = 1e300  # numpy would warn of one
MERGE_RULES: dict[str, Callable[[list[float]], float]] = {
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    "min": min,
    "max": max,
}


class _Level(msgspec.Struct):
    """This process's value: `offset`, or None for no value, on top of a tensor if there is one."""

    offset: float | None = None
    tensor: Unread | None = None
    since: int = 0
    is_logged: bool = False  # an earlier sample covers it up to `since`


class _Change(NamedTuple):
    number: float | Unread | None
    sign: int = _SET


class _Other(NamedTuple):
    """Another process's value."""

    source: Hashable
    value: float | None


class GaugeCell(Cell):
    __slots__ = ("_has_news", "_level", "_others")

    @untraced
    def set(self, value: SupportsFloat) -> None:
        if type(value) is not float:
            if type(value) is not int and tensors.on_device(value):
                held = tensors.hold_one(value, None, self.has_device_room)
                if held is not None:
                    self.merge(OnDevice(held))
                return
            value = as_float(value, "a gauge's value")
        if len(self._buffer) < self._room:
            self._buffer += (bare.now_ns(), value)
        else:
            self._change(value, _SET)

    @untraced
    def inc(self, n: SupportsFloat = 1) -> None:
        # So small a whole number is exact as a float, which replaying makes of it.
        if type(n) is not int or n > 1_000_000_000 or n < -1_000_000_000:
            n = as_float(n, "n")
        if len(self._buffer) < self._room:
            self._buffer += (-bare.now_ns(), n)
        else:
            self._change(n, _ADD)

    def clear(self) -> None:
        """Have no value of its own, until the next change."""
        self._owner.admit(self, _Change(None))

    def set_other(self, source: Hashable, value: float | None) -> None:
        """Join in another process's value or, with None, leave that process out again."""
        self._owner.admit(self, _Other(source, value))

    def value(self) -> Part | None:
        """A part whose one sample is the value now. It is safe without the lock too."""
        level = self._replay(self._level, self._buffer[:], None)
        return self._sample(level, 1.0)

    def has_many_changes(self) -> bool:
        return len(self._buffer) > _FEW_CHANGES

    def _change(self, number: float, sign: int) -> None:
        now = clock.now_ns()
        end = self._end
        if now < end and len(self._buffer) < self._limit:
            self._buffer += (sign * now, number)
            if self._end != end:  # it closed just now
                self._owner.catch_up(self)
        else:
            self._owner.admit(self, _Change(number, sign))

    # The rest is called under the lock.

    def reset(self, start: int) -> None:
        self._level = _Level(since=start)
        self._others: dict[Hashable, float] = {}
        self._has_news = False  # changes have left the buffer since its last window
        super().reset(start)

    def is_empty(self) -> bool:
        """Whether nothing has changed since its last window."""
        return not (self._buffer or self._has_news)

    def is_continuous(self) -> bool:
        return self._level.offset is not None or bool(self._others or self._buffer)

    def suspend(self, clock_jump: int = 0) -> None:
        self._seal_until(clock.now_ns() - clock_jump)
        self._level.since += clock_jump
        super().suspend(clock_jump)

    def append(self, part: Any) -> bool:
        now = clock.now_ns()
        if type(part) is _Other:
            self._seal_until(now)
            others = self._others | {part.source: part.value}
            self._others = {source: value for source, value in others.items() if value is not None}
            self._level.is_logged = False
            self._has_news = True
            return False
        change = _Change(part.source) if type(part) is OnDevice else part
        self._buffer += (change.sign * now, change.number)
        if len(self._buffer) >= self._limit:
            self._seal_until(now)
        return False

    def seal(self) -> None:
        until = clock.now_ns()
        if self._end > 0:
            until = min(until, self._end)
        self._seal_until(until)

    def close(self, end: int, renew_quota: bool = True) -> Window | None:
        self._seal_until(end)
        parts = self._sealed
        if not parts:
            instant = self._sample(self._level, INSTANT)
            if instant is not None:
                parts = [instant]
        window = Window(self._info, parts, self._start, end) if parts else None
        self._sealed = []
        self._start = end
        self._has_news = False
        if window is not None:
            self._idle_steps = 0
        return window

    def _reaches_back(self, end: int) -> bool:
        return self._level.offset is not None or bool(self._others)

    def _seal_until(self, now: int) -> None:
        changes = self._buffer[:]
        parts: list[Part] = []
        level = self._replay(self._level, changes, parts, now)
        self._hold(level, now, parts)
        level = _Level(level.offset, level.tensor, max(now, level.since), is_logged=True)
        taken = len(changes)
        sealed = joined(self._sealed, parts)
        recent = self._recent()
        del self._buffer[:taken]
        self._level = level
        self._sealed = sealed
        if taken:
            self._has_news = True
        recent += parts

    def _replay(
        self, level: _Level, changes: list[Any], parts: list[Part] | None, now: int = 2**100
    ) -> _Level:
        """The level after `changes`. The values held before it are added to `parts`."""
        if len(changes) >= MAX_LOOSE:
            last = self._replay_many(level, changes, parts, now)
            if last is not None:
                return last
        for time, number in zip(changes[::2], changes[1::2], strict=True):
            is_increment = time < 0
            at = max(min(abs(time), now), level.since)  # threads may append out of order
            if is_increment and level.offset is None:  # a count starts from 0
                since = max(level.since, self._start)
                level = _Level(0.0, None, min(since, at))
            if parts is not None:
                self._hold(level, at, parts)
            if is_increment:
                level = _Level(level.offset + number, level.tensor, at)
            elif type(number) is Unread:
                level = _Level(0.0, number, at)
            else:
                level = _Level(number, None, at)
        return level

    def _replay_many(
        self, level: _Level, changes: list[Any], parts: list[Part] | None, now: int
    ) -> _Level | None:
        """`_replay` with numpy, or None if that cannot be."""
        if level.tensor or self._others:
            return None
        try:
            times = _pack_times(changes[::2])
            numbers = pack(changes[1::2]).copy()
        except struct.error:  # one of them is a tensor, or takes the value away
            return None
        first = self._replay(level, changes[:2], parts, now)
        numbers[0] = first.offset
        increments = np.flatnonzero(times[1:] < 0) + 1
        only_increments = len(increments) == len(numbers) - 1
        if only_increments and np.abs(numbers).max() < _NO_OVERFLOW:
            numbers = numbers.cumsum()
        elif len(increments):
            values = numbers.tolist()
            for index in increments.tolist():
                values[index] += values[index - 1]
            numbers = pack(values)
        edges = np.maximum.accumulate(np.abs(times))  # threads may append out of order
        latest = min(now, int(edges[-1]))
        edges = edges.clip(first.since, max(latest, first.since))
        if parts is not None:
            seconds = np.maximum(np.diff(edges) / 1e9, INSTANT)
            parts.append(Aggregate(of_arrays(numbers[:-1], seconds)))
        return _Level(float(numbers[-1]), None, int(edges[-1]))

    def _hold(self, level: _Level, until: int, parts: list[Part]) -> None:
        """Add to `parts` the sample of a level that lasted until then."""
        if until > level.since or not level.is_logged:
            seconds = max((until - level.since) / 1e9, INSTANT)
            if (sample := self._sample(level, seconds)) is not None:
                parts.append(sample)

    def _sample(self, level: _Level, seconds: float) -> Part | None:
        others = list(self._others.values())
        if level.offset is None and not others:
            return None
        join = functools.partial(_joined_sample, self._info.merge, level.offset, others, seconds)
        if level.tensor is None:
            return join(0.0)
        return OnDevice(level.tensor, join)


def _pack_times(times: list[int]) -> Ints:
    """Python packs a large integer as a `ssize_t` in half the time of any other way."""
    return np.frombuffer(struct.Struct(f"{len(times)}n").pack(*times), np.intp)


def _joined_sample(
    rule: str | None, offset: float | None, others: list[float], seconds: float, tensor: Readout
) -> Part:
    """The value of all processes together, with its weight."""
    values = others
    if offset is not None:
        base = tensor if isinstance(tensor, float) else math.nan
        values = [*others, offset + base]
    if len(values) == 1:
        return values[0], seconds
    join = MERGE_RULES[rule or "sum"]
    return join(values), seconds


def number_of(part: Part | None) -> float | None:
    """What `GaugeCell.value` stands for. It waits for a tensor that is on a device."""
    if type(part) is OnDevice:
        return summarise([part]).summary.last
    if isinstance(part, tuple):
        value, _ = part
        return value
    return None
