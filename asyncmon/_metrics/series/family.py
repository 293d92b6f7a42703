"""The series of one name, and the limits on them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asyncmon._metrics.series.cell import Cell, lock
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.labels import LabelKey
from asyncmon._metrics.series.totals import MAX_SERIES
from asyncmon._metrics.series.windows import Windows
from asyncmon._runtime.warn import warn_once

MAX_SERIES_PER_NAME = 2_000
OVERFLOW_LABELS = (("overflow", "true"),)


class FamilyAddress(NamedTuple):
    """What a pickle holds of a family, to find it or make it again."""

    bus_token: bytes
    info: SeriesInfo
    is_named: bool


class Family:
    """The cells of one name, by their labels."""

    def __init__(
        self,
        info: SeriesInfo,
        windows: Windows,
        bus_token: bytes,
        is_named: bool,
        restore: Callable[[FamilyAddress, LabelKey, type], object],
    ) -> None:
        self.info = replace(info, labels=())
        self.windows = windows
        self.bus_token = bus_token
        self.is_named = is_named  # it is found by its name, and does not belong to one `Stat`
        self.restore = restore  # makes a series' state again after pickling
        # Not a method, as a cell that held its family would outlive its `Stat`.
        self._reduce_cell = functools.partial(_reduce_cell, restore, bus_token, is_named)
        self.cells: dict[LabelKey, Cell] = {}

    def address(self) -> FamilyAddress:
        return FamilyAddress(self.bus_token, self.info, self.is_named)

    def cell(self, labels: LabelKey) -> Cell:
        """The cell of these labels or, past a limit, the one for the overflow."""
        if (cell := self.cells.get(labels)) is not None:
            return cell
        is_full = len(self.cells) >= MAX_SERIES_PER_NAME or len(self.windows.cells) >= MAX_SERIES
        is_stats_own = not self.is_named and not self.cells  # the one that a `Stat` is made with
        if is_full and labels not in ((), OVERFLOW_LABELS) and not is_stats_own:
            warn_once(
                (Family, self.info.name),
                f"stat {self.info.name!r} has too many series, so new ones are recorded under "
                f"{dict(OVERFLOW_LABELS)}; keep ids and other unbounded values out of labels",
            )
            return self.cell(OVERFLOW_LABELS)
        info = self.info
        new_cell = self.windows.new_cell(replace(info, labels=labels), self.is_named)
        cell = self.cells.setdefault(labels, new_cell)
        cell.pickle_with(self._reduce_cell)
        if self.info is not info:  # an option was declared meanwhile
            self.describe(self.info)
        return cell

    def declare(self, wanted: SeriesInfo) -> None:
        """Take over what `wanted` declares: all of it or, on a conflict, nothing."""
        info = self.info.declaring(wanted)
        if info is not self.info:
            self.describe(info)

    def describe(self, info: SeriesInfo) -> None:
        """Give these options to all its cells."""
        self.info = info
        cells = list(self.cells.values())
        moved = [cell for cell in cells if cell.info.window_size != info.window_size]
        lock.run(self._describe, cells)
        self.windows.reopen(moved)

    def _describe(self, cells: list[Cell]) -> None:
        for cell in cells:
            cell.describe(replace(self.info, labels=cell.info.labels))


def _reduce_cell(restore: object, bus_token: bytes, is_named: bool, info: SeriesInfo) -> Any:
    return restore, (FamilyAddress(bus_token, info, is_named), info.labels, Cell)
