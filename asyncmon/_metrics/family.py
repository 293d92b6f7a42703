"""The series of one name, and the limits on them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from asyncmon._metrics.options import LabelKey, Options
from asyncmon._metrics.totals import MAX_SERIES
from asyncmon._metrics.window import gate
from asyncmon._runtime.complaints import complain_once

if TYPE_CHECKING:
    from asyncmon._metrics.registry import Registry
    from asyncmon._metrics.stat import Stat

MakeStat = Callable[["Family", LabelKey], "Stat"]

MAX_SERIES_PER_NAME = 2_000
OVERFLOW_LABELS = (("overflow", "true"),)


class Family:
    def __init__(self, registry: "Registry", name: str, options: Options, make: MakeStat) -> None:
        self.registry = registry
        self.name = name
        self.options = options
        self.series: dict[LabelKey, Stat] = {}
        self._make = make

    def series_for(self, labels: LabelKey) -> "Stat":
        if (stat := self.series.get(labels)) is not None:
            return stat
        is_full = len(self.series) >= MAX_SERIES_PER_NAME or len(self.registry.stats) >= MAX_SERIES
        if is_full and labels not in ((), OVERFLOW_LABELS):
            complain_once(
                (Family, self.name),
                f"stat {self.name!r} has too many series, so new ones are recorded under "
                f"{dict(OVERFLOW_LABELS)}; keep ids and other unbounded values out of labels",
            )
            return self.series_for(OVERFLOW_LABELS)
        return self.series.setdefault(labels, self._make(self, labels))

    def declare(self, wanted: Options) -> None:
        before = self.options.window_size
        self.options.declare(self.name, wanted)
        if self.options.window_size != before:
            self.rearm()

    def rearm(self) -> None:
        for stat in list(self.series.values()):
            gate.run(stat._rearm)
