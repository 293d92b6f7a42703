"""A run's series of one kind, as many as there is room for."""

from collections import Counter
from typing import Any, Self

from asyncmon._log.windows import WindowLine
from asyncmon.runs._read.incidents import fit_together, has_room
from asyncmon.runs._read.selection import Selection
from asyncmon.runs._read.series import LoggedSeries, Process
from asyncmon.runs._read.trail import Trail

MOST_SERIES = 50_000


class Catalog:
    """The series of all of a run's processes. What finds no room is counted in `left_out`."""

    def __init__(
        self, kind: str, make: type[LoggedSeries], selection: Selection, left_out: Counter[str]
    ) -> None:
        self._kind = kind  # "stats" or "fields"
        self._make = make
        self._selection = selection
        self._left_out = left_out
        self._series: list[LoggedSeries] = []
        self._names: set[str] = set()

    def with_windows(self) -> list[LoggedSeries]:
        return [series for series in self._series if series.windows]

    def new_series(
        self,
        process: Process,
        key: Any,
        first: WindowLine,
        trail: Trail | None = None,
        records: int = 1,
    ) -> LoggedSeries | None:
        """Begin one, and give it to the process. None if there is no room for its `records`."""
        if len(self._series) >= MOST_SERIES:
            self._left_out["series"] += records
            return None
        if not has_room(self._names, first.stat, self._kind, self._left_out, records):
            return None
        selection = self._selection
        series = self._make(process, first, selection.by_step, trail or Trail(first.stat))
        if selection.bands and first.stat not in self._names:  # several series get a line each
            series.bins = {}
        if selection.keep_windows:
            series.kept = []
        self._names.add(first.stat)
        self._series.append(series)
        process.series[key] = series
        return series

    def can_take_in(self, later: Self) -> bool:
        has_room_for_series = len(self._series) + len(later._series) <= MOST_SERIES
        return has_room_for_series and fit_together(self._names, later._names)

    def take_in(self, later: Self) -> None:
        for series in later._series:
            if series.name in self._names:  # only the first of a name has them
                series.bins = None
        self._series += later._series
        self._names |= later._names
