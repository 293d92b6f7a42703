"""Samples between being recorded and being summarised."""

import contextlib
import itertools
import math
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

from asyncmon import _numpy
from asyncmon._metrics.series.unread import Readout, Unread, read
from asyncmon._numpy import np
from asyncmon._summary.numbers import pack
from asyncmon._summary.summary import Summary, merge, of_arrays, of_floats, repeated

Path = tuple[str, ...]  # the names of the timers that a block ran inside, and its own

MAX_LOOSE = 256  # parts that wait, outside a cell's buffer, for their first reader
MAX_PATHS = 1000  # of one timer
MAX_ERROR_TYPES = 64
OTHER_ERRORS = "other"
_MAX_AGGREGATES = 4  # that wait likewise; each can take tens of kilobytes
_FEW_WEIGHTED = 8  # up to here, merging single samples is quicker than numpy


class PathTotals(msgspec.Struct, gc=False):
    """The blocks that ran at one place in the tree of timers. Times are in seconds."""

    path: Path
    count: int
    total: float
    self_time: float

    def add(self, count: int, total: float, self_time: float) -> None:
        self.count += count
        self.total += total
        self.self_time += self_time


class Aggregate(msgspec.Struct, omit_defaults=True, gc=False):
    """Any number of samples, summarised. It never changes."""

    summary: Summary
    errors: dict[str, int] | None = None
    paths: list[PathTotals] | None = None


class TimedBlock(msgspec.Struct, gc=False):
    """A timer's sample that has more to tell than its length."""

    seconds: float
    path: Path | None = None
    self_time: float = 0.0
    error: str | None = None


class OnDevice(msgspec.Struct):
    """Samples that are yet to be read. `convert` makes the part that then stands for them."""

    source: Unread
    convert: "Callable[[Readout], Part] | None" = None


# A tuple is a value and its weight.
Part: TypeAlias = float | tuple[float, float] | TimedBlock | Aggregate | OnDevice


def summarise(parts: list[Any]) -> Aggregate:
    """All these parts as one. It waits for samples that are on a device."""
    if parts and type(parts[0]) is float:
        try:
            return Aggregate(of_floats(parts))
        except (TypeError, struct.error):  # not all are floats
            pass
    elif len(parts) == 1 and type(parts[0]) is Aggregate:
        return parts[0]
    if OnDevice in map(type, parts):
        read([part.source for part in parts if type(part) is OnDevice])
        parts = [_resolved(part) if type(part) is OnDevice else part for part in parts]
    return _summarise_mixed(parts)


def count_of(parts: list[Any]) -> int:
    """What the summary's count will be. Samples that are still on a device count as finite."""

    return sum(map(_count_of_part, parts))


def _count_of_part(part: Any) -> int:
    if type(part) is OnDevice:
        if is_waiting(part):
            return part.source.count
        part = _resolved(part)
    if type(part) is Aggregate:
        return part.summary.count
    if type(part) is tuple:
        value, weight = part
        return 1 if math.isfinite(value) and weight != 0 else 0
    return 1 if type(part) is TimedBlock or math.isfinite(part) else 0


def sum_of(parts: list[Any]) -> float:
    """What the summary's sum will be, for finite samples. It is much quicker than that."""
    others = [summarise([part]).summary for part in parts if type(part) is not float]
    loose = sum([part for part in parts if type(part) is float], 0.0)
    return sum([summary.sum for summary in others if summary.count], loose)


def is_waiting(part: Part) -> bool:
    return type(part) is OnDevice and part.source.result is None


def joined(earlier: list[Part], parts: list[Part]) -> list[Part]:
    """Both in one new list, which is kept small."""
    both = earlier + parts
    if len(both) >= MAX_LOOSE or Aggregate in map(type, both[_MAX_AGGREGATES:]):
        return fold(both)
    return both


def fold(parts: list[Any]) -> list[Part]:
    """Summarise all that can be, without waiting for any device."""
    if type(parts[0]) is float and _numpy.is_loaded():  # as a rule, all are floats then
        with contextlib.suppress(struct.error):
            return [Aggregate(of_arrays(pack(parts)))]
    if OnDevice not in set(map(type, parts)):
        return [_summarise_mixed(parts)]
    folded: list[Part] = []
    for waiting, run in itertools.groupby(parts, is_waiting):
        if waiting:
            folded += run
        else:
            folded.append(summarise(list(run)))
    return folded


def _resolved(part: OnDevice) -> Part:
    result = part.source.result
    assert result is not None
    if part.convert is not None:
        return part.convert(result)
    if isinstance(result, Summary):
        return Aggregate(result)
    return result


def _summarise_mixed(parts: list[Any]) -> Aggregate:
    summaries: list[Summary] = []
    values: list[float] = []
    weights: dict[int, float] = {}  # by place in `values`
    tally = _TimerTally()
    for kind, group in itertools.groupby(parts, type):
        run = list(group)
        if kind is float:
            values += run
        elif kind is tuple:
            weights.update(enumerate([weight for _, weight in run], len(values)))
            values += [value for value, _ in run]
        elif kind is TimedBlock:
            seconds = [block.seconds for block in run]
            values += seconds
            tally.add_blocks(run, seconds)
        else:
            summaries += _measure(values, weights)  # first, so that `last` is right
            summaries += [aggregate.summary for aggregate in run]
            values = []
            weights = {}
            tally.add_aggregates(run)
    summary = merge(summaries + _measure(values, weights))
    paths = list(tally.paths.values())
    return Aggregate(summary, tally.errors or None, paths or None)


def _measure(values: list[float], weights: dict[int, float]) -> list[Summary]:
    """Summaries that hold these samples between them."""
    if not weights:
        return [of_floats(values)] if values else []
    if len(values) <= _FEW_WEIGHTED or not _numpy.is_loaded():
        pairs = [(value, weights.get(place, 1.0)) for place, value in enumerate(values)]
        return [repeated(value, 1, weight) for value, weight in pairs if weight]
    shares = np.ones(len(values))
    shares[list(weights)] = list(weights.values())
    return [of_arrays(pack(values), shares)]


class _TimerTally:
    """Adds up the errors and the paths of timers."""

    __slots__ = ("errors", "paths")

    def __init__(self) -> None:
        self.errors: dict[str, int] = {}
        self.paths: dict[Path, PathTotals] = {}

    def add_blocks(self, blocks: list[TimedBlock], seconds: list[float]) -> None:
        for error in [block.error for block in blocks if block.error]:
            self._add_error(error, 1)
        paths = [block.path for block in blocks]
        if paths.count(paths[0]) == len(paths):  # as a rule, all ran at one place
            self_time = sum([block.self_time for block in blocks])
            self._add_path(paths[0], len(blocks), sum(seconds), self_time)
        else:
            for block in blocks:
                self._add_path(block.path, 1, block.seconds, block.self_time)

    def add_aggregates(self, aggregates: list[Aggregate]) -> None:
        for aggregate in aggregates:
            for error, count in (aggregate.errors or {}).items():
                self._add_error(error, count)
            for totals in aggregate.paths or ():
                self._add_path(totals.path, totals.count, totals.total, totals.self_time)

    def _add_error(self, error: str, count: int) -> None:
        if error not in self.errors and len(self.errors) >= MAX_ERROR_TYPES:
            error = OTHER_ERRORS
        self.errors[error] = self.errors.get(error, 0) + count

    def _add_path(self, path: Path | None, count: int, total: float, self_time: float) -> None:
        if path is None:
            return
        if path not in self.paths and len(self.paths) >= MAX_PATHS:
            path = path[-1:]
        if (totals := self.paths.get(path)) is None:
            self.paths[path] = PathTotals(path, count, total, self_time)
        else:
            totals.add(count, total, self_time)
