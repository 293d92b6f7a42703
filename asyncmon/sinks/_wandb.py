"""Closed windows as rows of a Weights & Biases run."""

import atexit
from typing import Any

import numpy as np

from asyncmon._events import draining
from asyncmon._events.event import Event
from asyncmon._events.matching import STAT_EVENT
from asyncmon._metrics.registry import registries
from asyncmon._metrics.stat_event import StatEvent
from asyncmon._runtime.checks import brief, check_name
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import EXIT_TIMEOUT
from asyncmon.sinks._checks import require
from asyncmon.sinks._curves import Steps, curve_name, has_spread, histogram


class WandbSink:
    """Logs each closed window to `run`, which `wandb.init()` returned, and never finishes it.

    wandb discards a row whose own step is behind. So the event's step goes into the column
    `step_metric` instead, which becomes the x-axis of the window's curves.
    """

    __module__ = "asyncmon.sinks"

    threaded = True
    match = STAT_EVENT

    def __init__(self, run: Any, *, step_metric: str = "step", histograms: bool = True) -> None:
        require("wandb", extra="wandb")
        if not (hasattr(run, "log") and hasattr(run, "define_metric")):
            raise TypeError(f"run must be what wandb.init() returns, not {brief(run)}")
        self._run, self._histograms = run, histograms
        self._step_metric = check_name(step_metric, "step_metric")
        self._steps = Steps()
        self._defined: set[str] = set()
        # Exit hooks run newest first, and the one of `wandb.init()` is newer than asyncmon's.
        atexit.unregister(_deliver_last_windows)
        atexit.register(_deliver_last_windows)

    def __call__(self, event: Event) -> None:
        if not isinstance(event, StatEvent):
            return
        from wandb import Histogram

        values = dict(event.data)
        if self._histograms and has_spread(event.summary):
            weights, edges = map(np.array, histogram(event.summary))
            values[f"{event.stat}.histogram"] = Histogram(np_histogram=(weights, edges))
        # To `define_metric`, a star is a glob.
        row = {curve_name(key, event).replace("*", "%2A"): values[key] for key in values}
        for name in row.keys() - self._defined:
            self._run.define_metric(name, step_metric=self._step_metric)
            self._defined.add(name)
        self._run.log(row | {self._step_metric: self._steps.of(event)})


def _deliver_last_windows() -> None:
    deadline = Deadline(EXIT_TIMEOUT)
    for registry in registries:
        if any(isinstance(each.handler, WandbSink) for each in registry.router.routes.targets):
            registry.router.close_windows(in_background=True)
            draining.flush(registry.router, deadline)
