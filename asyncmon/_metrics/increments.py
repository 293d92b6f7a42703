"""A bus's totals as increments, for exporters that send each sample once."""

import os

from asyncmon._metrics.collecting import Tap
from asyncmon._metrics.registry import Registry
from asyncmon._metrics.series.cell import lock
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, Part, summarise
from asyncmon._metrics.series.totals import CUMULATIVE, Total
from asyncmon._runtime.finalizers import Finalizer
from asyncmon._summary.summary import repeated

Increment = tuple[SeriesInfo, Aggregate]


class Increments:
    """Each of this process's samples and losses is in exactly one `take()`, the earliest too."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._pid: int | None = None  # of the process that opened the tap, as a fork closes it

    def take(self) -> list[Increment]:
        """What was recorded and lost since the last call. Gauges have no increments."""
        is_open = self._pid == os.getpid()
        taken = self._tap.read(clear=True) if is_open else self._begin()
        recorded = [(info, aggregate) for info, aggregate in taken if info.kind != "gauge"]
        return recorded + self._losses()

    def _begin(self) -> list[Increment]:
        """Open the tap, and return all that came before it."""
        totals = self._registry.windows.totals
        tap = Tap(self._registry)
        self._tap = tap
        self._pid = os.getpid()
        self._lost: dict[tuple[str, str], int] = {}  # as of the last `take`
        Finalizer(self, lambda: lock.run(totals.close_tap, tap))

        def so_far(total: Total) -> tuple[SeriesInfo, list[Part]]:
            total.take(tap)  # what it has gathered already is in the total too
            return total.info, total.parts(CUMULATIVE)

        found = lock.read(lambda: [so_far(total) for total in list(totals.by_key.values())])
        return [(info, summarise(parts)) for info, parts in found if parts]

    def _losses(self) -> list[Increment]:
        found = []
        for (name, handler), lost in self._registry.router.losses.counts.copy().items():
            so_far = lost.value
            count = so_far - self._lost.get((name, handler), 0)
            self._lost[name, handler] = so_far
            if count > 0:
                info = SeriesInfo(name, (("handler", handler),))
                found.append((info, Aggregate(repeated(1.0, count))))
        return found
