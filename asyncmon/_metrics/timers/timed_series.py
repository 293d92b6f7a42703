"""What the timers of one series share."""

from typing import Any

from asyncmon._events.router import Router
from asyncmon._metrics.series.family import Family
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.labels import LabelKey
from asyncmon._metrics.timers.blocks import Blocks


class TimedSeries:
    __slots__ = (
        "__weakref__",
        "blocks",
        "cell",
        "family",
        "has_moved",
        "name",
        "router",
        "running",
    )

    def __init__(self, family: Family, labels: LabelKey, blocks: Blocks, router: Router) -> None:
        family.declare(SeriesInfo(family.info.name, kind="timer"))
        self.family = family
        self.cell = family.cell(labels)
        self.name = family.info.name
        self.blocks = blocks
        self.router = router
        self.running: dict[Any, int] = {}  # each timer that is in use, with its start
        self.has_moved = False  # a block's labels have been changed to those of another series

    def __reduce__(self) -> tuple[Any, ...]:
        return self.family.restore, (self.family.address(), self.cell.info.labels, TimedSeries)
