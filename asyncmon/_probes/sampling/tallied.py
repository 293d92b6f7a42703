"""A window of the stacks that a subprocess has noted before it imported asyncmon."""

import time
from typing import TYPE_CHECKING

from asyncmon._probes.sampling.accounts import Spent, Spot
from asyncmon._probes.sampling.stretches import Place
from asyncmon._probes.sampling.tables import window_of
from asyncmon._probes.sampling.traces import Trace
from asyncmon._probes.sampling.window import StackWindow

if TYPE_CHECKING:
    from _asyncmon_hook.tally import Tally


def window_from(tally: "Tally") -> tuple[StackWindow, int]:
    """Also how many nanoseconds ago it ended."""
    spent = []
    for key, count in tally.counts.items():
        trace = Trace([Place(*place) for place in reversed(tally.stacks[key])])
        spent.append(Spent("running", "main thread", Spot(trace, None), count * tally.GAP_NS))
    window = window_of(spent, (tally.ended_ns - tally.began_ns) / 1e9)
    window.cpu = sum(one.nanoseconds for one in spent) / 1e9
    return window, time.clock_gettime_ns(time.CLOCK_MONOTONIC) - tally.ended_ns
