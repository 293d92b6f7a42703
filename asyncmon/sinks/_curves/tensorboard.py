"""Closed windows as TensorBoard's scalars and histograms."""

import os
from collections import defaultdict
from typing import Any

from asyncmon._events.event import Event
from asyncmon._events.matching import Match
from asyncmon._events.names import STAT_EVENT
from asyncmon._metrics.series.stat_event import StatEvent
from asyncmon._runtime.checks import brief
from asyncmon._summary.summary import Summary
from asyncmon.sinks._curves.curves import Curves, StepAxis, curve_name, histogram, series_name
from asyncmon.sinks._curves.points import Points


class TensorboardEventHandler:
    """Writes each key of a closed window to a `SummaryWriter`, as a scalar.

    What `record_many` records is one curve of its plain name, and so are the stats that match
    `scalars`, a glob or several. Any other window of several samples also gives a histogram,
    unless `histograms` is false.

    Points are at the event's step or, if it has none, at a rising one. Windows that share a step
    are merged. The writer is flushed, never closed.
    """

    __module__ = "asyncmon.sinks"

    threaded = True
    match = STAT_EVENT

    def __init__(self, writer: Any, *, histograms: bool = True, scalars: Match = ()) -> None:
        if not callable(getattr(writer, "add_scalar", None)):
            raise TypeError(
                f"writer must be a torch.utils.tensorboard.SummaryWriter, not {brief(writer)}"
            )
        self._writers = {os.getpid(): writer}  # by process
        self._curves = Curves(scalars, histograms and hasattr(writer, "add_histogram_raw"))
        self._axis = StepAxis()
        self._points: defaultdict[str, Points] = defaultdict(Points)

    def __call__(self, event: Event) -> None:
        if event.name != STAT_EVENT:
            return
        writer = self._writer()
        if not isinstance(event, StatEvent):  # the program's own, under that name
            self._draw(writer, self._axis.step_of(event), event)
            return
        for step, window in self._points[series_name(event)].add(event):
            self._draw(writer, step, window)

    def flush(self) -> None:
        writer = self._writers.get(os.getpid())
        if flush := getattr(writer, "flush", None):
            flush()

    def _draw(self, writer: Any, step: int, event: Event) -> None:
        place = {"global_step": step, "walltime": event.time_ns / 1e9}
        for key, value in self._curves.values(event).items():
            writer.add_scalar(curve_name(key, event), value, **place)
        if isinstance(event, StatEvent) and self._curves.has_histogram(event):
            writer.add_histogram_raw(series_name(event), **_raw_histogram(event.summary), **place)

    def _writer(self) -> Any:
        """This process's. A writer's thread does not survive a fork, so a child opens another."""
        pid = os.getpid()
        if pid not in self._writers:
            given = next(iter(self._writers.values()))
            if hasattr(given, "get_logdir"):
                self._writers[pid] = type(given)(given.get_logdir())
            else:
                self._writers[pid] = given
            self._points.clear()  # those samples are the parent's
        return self._writers[pid]


def _raw_histogram(summary: Summary) -> dict[str, Any]:
    weights, edges = histogram(summary)
    mean_square = summary.stddev * summary.stddev + summary.mean * summary.mean
    return {
        "min": summary.min,
        "max": summary.max,
        "num": summary.weight,
        "sum": summary.sum,
        "sum_squares": summary.weight * mean_square,
        "bucket_limits": edges[1:],
        "bucket_counts": weights,
    }
