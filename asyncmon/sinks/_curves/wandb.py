"""Closed windows as rows of a Weights & Biases run."""

from typing import Any

import numpy as np

from asyncmon._events.event import Event
from asyncmon._events.matching import Match
from asyncmon._events.names import STAT_EVENT
from asyncmon._metrics.series.stat_event import StatEvent
from asyncmon._runtime.checks import brief, check_name, require
from asyncmon.sinks._curves.curves import Curves, StepAxis, curve_name, histogram
from asyncmon.sinks._curves.wandb_rows import row_writer
from asyncmon.sinks._exit import deliver_early_at_exit

_WANDBS_OWN = ("_step", "_runtime", "_timestamp", "_wandb")


class WandbSink:
    """Logs closed windows to `run`, which `wandb.init()` returned, and never finishes it.

    The windows that a step closes are one row. wandb discards a row whose own step is behind, so
    the step goes into the column `step_metric` instead, which becomes the curves' x-axis. The
    script may go on calling `wandb.log(step=)`. Finishing the run unregisters the sink first.

    What `record_many` records is one curve of its plain name, and so are the stats that match
    `scalars`, a glob or several. Any other window of several samples also gives a histogram,
    unless `histograms` is false.
    """

    __module__ = "asyncmon.sinks"

    threaded = True
    match = STAT_EVENT

    def __init__(
        self, run: Any, *, step_metric: str = "step", histograms: bool = True, scalars: Match = ()
    ) -> None:
        require("wandb", extra="wandb")
        if not (hasattr(run, "log") and hasattr(run, "define_metric")):
            raise TypeError(f"run must be what wandb.init() returns, not {brief(run)}")
        self._run = run
        self._curves = Curves(scalars, histograms)
        self._step_metric = check_name(step_metric, "step_metric")
        self._axis = StepAxis()
        self._defined: set[str] = set()  # the columns that wandb knows the x-axis of
        self._write = row_writer(self, run)
        deliver_early_at_exit(self)

    def __call__(self, event: Event) -> None:
        WandbSink.handle_batch(self, [event])  # a subclass's own may be what called this

    def handle_batch(self, events: list[Event]) -> None:
        for step, row in self._rows(events):
            for name in row.keys() - self._defined:
                self._run.define_metric(name, step_metric=self._step_metric)
                self._defined.add(name)
            self._write(row | {self._step_metric: step})

    def _rows(self, events: list[Event]) -> list[tuple[int, dict[str, Any]]]:
        """Each row with its step. A series' second window at a step needs another row."""
        rows = []
        latest: dict[int, dict[str, Any]] = {}  # by step
        for event in events:
            if not isinstance(event, StatEvent):
                continue
            step = self._axis.step_of(event)
            columns = self._columns(event)
            row = latest.get(step)
            if row is None or not row.keys().isdisjoint(columns):
                row = {}
                latest[step] = row
                rows.append((step, row))
            row.update(columns)
        return rows

    def _columns(self, event: StatEvent) -> dict[str, Any]:
        from wandb import Histogram

        values: dict[str, Any] = self._curves.values(event)
        if self._curves.has_histogram(event):
            weights, edges = map(np.array, histogram(event.summary))
            values[f"{event.stat}.histogram"] = Histogram(np_histogram=(weights, edges))
        return {self._column(curve_name(key, event)): value for key, value in values.items()}

    def _column(self, curve: str) -> str:
        if curve in ("", self._step_metric, *_WANDBS_OWN):
            return f"{curve}.value"
        return curve.replace("*", "%2A")  # to `define_metric`, a star is a glob
