"""The data of the page's chart of step time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncmon._numpy import Floats
from asyncmon.runs._diagnose.steps import StepBins
from asyncmon.runs._read.curve import AT
from asyncmon.runs._read.series import LoggedSeries

_MOST_PARTS = 7
_INNER = ("data", "forward", "backward", "optimizer")  # the timers that the integrations nest


def step_chart(stats: Sequence[LoggedSeries]) -> dict[str, Any] | None:
    """Seconds a step along the run, and the parts that add up to them."""
    steps = StepBins(stats)
    [used] = np.nonzero(steps.counts)
    if len(used) < 2:
        return None

    def total(seconds: Floats) -> float:
        return float(seconds[used].sum())

    def exceed_the_step(parts: dict[str, Floats]) -> bool:
        """As they do if they overlap, or ran outside it."""
        return sum(map(total, parts.values())) > 1.02 * total(steps.seconds)

    def per_step(seconds: Floats) -> Any:
        return (seconds[used] / steps.counts[used]).tolist()

    parts = {name: seconds for name, seconds in steps.parts().items() if name != steps.timer}
    if exceed_the_step(parts):
        parts = {name: parts[name] for name in parts if name.rpartition("/")[2] in _INNER}
    if exceed_the_step(parts):
        parts = {}
    largest = sorted(parts, key=lambda name: -total(parts[name]))[:_MOST_PARTS]
    rest = np.maximum(steps.seconds - sum(parts[name] for name in largest), 0)
    return {
        "timer": steps.timer,
        "axis": steps.axis,
        "at": [int(at) for at in steps.all[AT, used]],
        "total": per_step(steps.seconds),
        "parts": [{"name": name, "seconds": per_step(parts[name])} for name in largest],
        "rest": per_step(rest),
    }
