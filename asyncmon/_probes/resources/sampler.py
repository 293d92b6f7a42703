"""Taking readings at intervals, and setting one bus's gauges from them.

Invariant: a bus has one sampler, whose state changes only in its own jobs. So however many
watchers overlap, there is one series of readings, and a reading that hangs holds up no caller.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from asyncmon._core import Core
from asyncmon._metrics.instruments.gauge import Gauge
from asyncmon._metrics.series.cell import Cell
from asyncmon._metrics.series.family import Family
from asyncmon._metrics.series.info import Key, MergeRule, SeriesInfo
from asyncmon._metrics.series.labels import LabelKey
from asyncmon._probes.resources.gpus import read_gpus
from asyncmon._runtime.collector import GcTime
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.periodic import Periodic
from asyncmon._runtime.warn import warn_once

if TYPE_CHECKING:
    from asyncmon._probes.resources.process import ProcessTree

_READINGS_PER_WINDOW = 5
_GC_TIME = SeriesInfo("process/gc_time", kind="counter", unit="s")
_GAUGES = {
    name: SeriesInfo(name, kind="gauge", unit=unit, merge=cast(MergeRule, merge))
    for name, unit, merge in (
        ("process/cpu", None, "sum"),
        ("process/cpu_limit", None, "max"),
        ("process/memory", "By", "sum"),
        ("process/memory_unmeasured", "By", "sum"),
        ("process/memory_limit", "By", "max"),
        ("process/threads", None, "sum"),
        ("process/open_files", None, "sum"),
        ("process/children", None, "sum"),
        ("gpu/memory", "By", "sum"),
        ("gpu/memory_reserved", "By", "sum"),
        ("gpu/memory_limit", "By", "max"),
        ("gpu/utilization", None, "mean"),
    )
}


class ResourceSampler:
    """Reads at the shortest interval that any of its watchers asks for."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.jobs = JobQueue()
        self._intervals: dict[object, int] = {}  # in nanoseconds, by watcher
        self._gauges: dict[Key, Gauge] = {}
        self._readings = Periodic(self._request_reading, self._next_reading_in)
        self._tree: ProcessTree | None = None  # unless all watchers want only the GPUs
        self._gc_time: GcTime | None = None
        self._gc_counter: Cell | None = None

    def add(self, watcher: object, interval: int, only_gpus: bool) -> None:
        self.jobs.post(functools.partial(self._add, watcher, interval, only_gpus))

    def remove(self, watcher: object) -> None:
        self.jobs.post(functools.partial(self._remove, watcher))

    def stop_timing_gc(self) -> None:
        if self._gc_time is not None:
            self._gc_time.close()

    def _add(self, watcher: object, interval: int, only_gpus: bool) -> None:
        if not self._intervals:
            self._tree = None
            self._gc_time = None
            self._gc_counter = None
            self._window = interval * _READINGS_PER_WINDOW
        if self._tree is None and not only_gpus:
            from asyncmon._probes.resources.process import ProcessTree  # which imports psutil

            self._tree = ProcessTree()
            self._gc_time = GcTime()
        self._intervals[watcher] = interval
        self._read()

    def _remove(self, watcher: object) -> None:
        is_last = list(self._intervals) == [watcher]
        if is_last:
            self._read()
            self.stop_timing_gc()
            if self._gc_counter is not None:
                self._core.close_window_of(self._gc_counter)
            self._close_gauges(list(self._gauges))
        self._intervals.pop(watcher, None)
        self._readings.restart()

    def _next_reading_in(self) -> float | None:
        intervals = list(self._intervals.values())
        return min(intervals) / 1e9 if intervals else None

    def _request_reading(self) -> None:
        if not self.jobs.is_behind():
            self.jobs.post(self._read)

    def _read(self) -> None:
        if not self._intervals:
            return
        values = self._take_values()
        self._close_gauges(self._gauges.keys() - values.keys())  # rather than keep old values
        for (name, labels), value in values.items():
            with _reported(name):
                self._gauge(name, labels).set(value)
        if self._gc_time is not None:
            with _reported(_GC_TIME.name):
                if self._gc_counter is None:
                    self._gc_counter = self._family(_GC_TIME).cell(())
                self._gc_counter.add(self._gc_time.take())
        self._readings.restart()  # from its end, so that slow readings do not run back to back

    def _take_values(self) -> dict[Key, float]:
        values: dict[Key, float] = {}
        if self._tree is not None:
            with _reported("the process"):
                for name, value in self._tree.read().items():
                    values[name, ()] = value
        with _reported("the GPUs"):
            for device, found in read_gpus().items():
                labels = (("device", device),)
                for name, value in found.items():
                    values[name, labels] = value
        return values

    def _gauge(self, name: str, labels: LabelKey) -> Gauge:
        key = name, labels
        if key not in self._gauges:
            self._gauges[key] = self._core.gauge(self._family(_GAUGES[name]), labels)
        return self._gauges[key]

    def _close_gauges(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._gauges.pop(key).close()

    def _family(self, info: SeriesInfo) -> Family:
        family = self._core.declare(info)
        family.describe(replace(family.info, window_size=self._window))  # over an earlier one's
        return family


@contextlib.contextmanager
def _reported(what: str) -> Iterator[None]:
    """Turn an error into one warning, so that the other figures go on."""
    try:
        yield
    except Exception as error:
        warn_once((ResourceSampler, what), f"watch_resources has no figures for {what}: {error!r}")


def sampler_of(core: Core) -> ResourceSampler:
    """The sampler that the bus's watchers share, which lasts while one of them holds it."""
    return _samplers.get(core.token) or _samplers.setdefault(core.token, ResourceSampler(core))


def _reset_in_child() -> None:
    for sampler in list(_samplers.values()):
        sampler.stop_timing_gc()
    _samplers.clear()


_samplers: weakref.WeakValueDictionary[bytes, ResourceSampler] = weakref.WeakValueDictionary()
after_fork(Layer.FEATURES, _reset_in_child)
