"""A bus's totals as exporters need them: as increments, or as sums that never fall."""

import math
import os
import weakref
from collections.abc import Hashable

from asyncmon._metrics.collecting import Tap
from asyncmon._metrics.registry import Registry
from asyncmon._metrics.series.cell import lock
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, Part, summarise
from asyncmon._metrics.series.totals import CUMULATIVE, Total
from asyncmon._summary.summary import repeated

Increment = tuple[SeriesInfo, Aggregate]


class Increments:
    """Each of this process's samples and losses is in exactly one `take()`, the earliest too."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._pid: int | None = None  # a fork closes the tap

    def take(self) -> list[Increment]:
        taken = self._tap.read(clear=True) if self._pid == os.getpid() else self._begin()
        return [each for each in taken if each[0].kind != "gauge"] + self._losses()

    def _begin(self) -> list[Increment]:
        totals = self._registry.windows.totals
        self._tap = tap = Tap(self._registry)
        self._pid = os.getpid()
        self._lost: dict[tuple[str, str], int] = {}
        weakref.finalize(self, lock.run, totals.close_tap, tap).atexit = False

        def so_far(total: Total) -> list[Part]:
            total.take(tap)  # what it has gathered already is in the total too
            return total.parts(CUMULATIVE)

        found = lock.read(lambda: [(x.info, so_far(x)) for x in list(totals.by_key.values())])
        return [(info, summarise(parts)) for info, parts in found if parts]

    def _losses(self) -> list[Increment]:
        found = []
        for key, lost in self._registry.router.losses.counts.copy().items():
            before, self._lost[key] = self._lost.get(key, 0), lost.value
            if (count := self._lost[key] - before) > 0:
                info = SeriesInfo(key[0], (("handler", key[1]),))
                found.append((info, Aggregate(repeated(1.0, count))))
        return found


class RisingSums:
    """Hides the falls that rounding causes, as samples are added up again in another order.

    A server takes any fall for a restart, and would count the whole sum a second time.
    """

    def __init__(self) -> None:
        self._last: dict[Hashable, float] = {}

    def steady(self, key: Hashable, total: float) -> float:
        last = self._last.get(key, total)
        if total < last and math.isclose(total, last, rel_tol=1e-12):
            return last
        self._last[key] = total
        return total
