"""The series that are made of the numbers in a run's events."""

from collections import Counter
from typing import Any, Self

import numpy as np

from asyncmon._events.names import STAT_EVENT
from asyncmon._log.format import typed
from asyncmon._log.windows import WindowLine
from asyncmon._numpy import Floats
from asyncmon._summary.numbers import pack
from asyncmon._summary.summary import of_arrays
from asyncmon.runs._read.catalog import Catalog
from asyncmon.runs._read.fields import Column, Moments, Rows, columns_of, number_of
from asyncmon.runs._read.pile import Columns
from asyncmon.runs._read.selection import Selection
from asyncmon.runs._read.series import LoggedSeries, Process
from asyncmon.runs._read.trail import Trail

_BYTES_A_WINDOW = 256  # about, in a pile; a field may let as many bytes wait
# Numbers that name something, and measure nothing.
_NOT_MEASURES = frozenset(
    {"step", "global_step", "_step", "id", "pid", "process", "thread", "lineno", "level_number"}
)


class LoggedField(LoggedSeries):
    """A number in ordinary events, as windows of one sample."""

    def __init__(self, process: Process, first: WindowLine, by_step: bool, trail: Trail) -> None:
        super().__init__(process, first, by_step, trail)
        self._moments = bytearray()
        self._values = bytearray()

    def add_numbers(self, moments: Floats, values: Floats) -> None:
        """In any order, up to the next settling."""
        self._moments += moments.tobytes()
        self._values += values.tobytes()

    def settle_if_full(self) -> None:
        if len(self._moments) + len(self._values) >= self._batch * _BYTES_A_WINDOW:
            self.settle()

    def settle(self) -> None:
        if not self._values:
            return
        moments = np.frombuffer(self._moments).reshape(-1, 3)
        order = moments[:, -1].argsort(kind="stable")
        steps, times, places = moments[order].T
        values = np.frombuffer(self._values)[order]
        self._moments = bytearray()
        self._values = bytearray()
        self.last_ns = max(self.last_ns, float(times.max()))
        counts = np.isfinite(values).astype(float)
        finite = np.where(counts, values, np.nan)
        zeros = np.zeros(len(values))
        columns = Columns(
            step=steps,
            start_ns=np.where(times, times, places),
            end_ns=times,
            samples=counts,
            nonfinite=1 - counts,
            weight=counts,
            sum=finite,
            min=finite,
            max=finite,
            m2=zeros,
            last=finite,
            zero=zeros,
            form=zeros,
            nested=zeros,
        )
        self._add(columns, of_arrays(values), lambda some: of_arrays(values[some]))
        if self.process.start is not None:  # one process's lines are in order, whatever their times
            self.last = float(finite[-1])


class FieldCatalog(Catalog):
    """A run's fields, as far as they are selected."""

    def __init__(self, selection: Selection, left_out: Counter[str]) -> None:
        super().__init__("fields", LoggedField, selection, left_out)

    def add_rows(
        self, process: Process, name: str, rows: Rows, may_be_quoted: bool
    ) -> tuple[list[LoggedField], list[Column]]:
        """Add events that are alike. Return the series that have grown, and their columns."""
        grown = []
        wanted = []
        for column in columns_of(name, rows, may_be_quoted):
            series = process.series.get((column.owner, column.field))
            series = series or self._new_field(process, column)
            if type(series) is LoggedField:
                series.add_numbers(column.moments, column.values)
                grown.append(series)
                wanted.append(column)
        return grown, wanted

    def add_aggregates(self, process: Process, data: dict[str, Any], moment: Moments) -> bool:
        """Make fields of a window that went through structlog, which kept only its columns."""
        stat = typed(data, "stat", str) or ""
        logged_labels = typed(data, "labels", dict) or {}
        labels = {key: str(value) for key, value in logged_labels.items()}
        merged = data.get("merged") is True
        is_selected = self._selection.names
        wanted = False
        for field in data:
            is_aggregate = field.startswith(stat) and "." in field
            if not is_aggregate or not (is_selected(field) or is_selected(stat)):
                continue
            value = number_of(data[field])
            if value is None:
                continue
            key = (field, tuple(labels.items()), merged)
            first = WindowLine(1, STAT_EVENT, 0, field, 0, labels=labels, merged=merged)
            series = process.series.get(key) or self.new_series(process, key, first)
            if type(series) is LoggedField:
                wanted = True
                series.add_numbers(pack(moment), pack([value]))
                series.settle_if_full()
        return wanted

    def can_take_in(self, later: Self) -> bool:
        is_placed_by_line = any("line" in series.curves for series in later._series)
        return not is_placed_by_line and super().can_take_in(later)

    def _new_field(self, process: Process, column: Column) -> LoggedSeries | None:
        owner, field, _, values = column
        if field in _NOT_MEASURES or field.endswith("_id"):
            return None
        whole_name = f"{owner}.{field}"
        is_selected = self._selection.names
        if not (is_selected(whole_name) or is_selected(owner)):
            return None
        first = WindowLine(1, owner, 0, whole_name, 0)
        return self.new_series(process, (owner, field), first, records=len(values))
