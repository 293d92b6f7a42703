"""A run's windows as a pandas DataFrame."""

import importlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from asyncmon._log import windows
from asyncmon.runs._read.series import LoggedSeries
from asyncmon.runs._report.rows import measures

_BEFORE_LABELS = ("stat", "step", "time", "rank", "attempt")
_AFTER_LABELS = (
    *("count", "nonfinite", "weight", "sum", "mean", "stddev", "min", "max", "p50", "p90", "p99"),
    *("last", "seconds", "kind", "unit"),
)


def require_pandas() -> Any:
    try:
        return importlib.import_module("pandas")
    except ImportError as error:
        raise ImportError("frame() needs pandas; install asyncmon's 'pandas' extra") from error


def frame_of(stats: Sequence[LoggedSeries]) -> Any:
    """A row for each window that these series kept, in order of time."""
    pandas = require_pandas()
    labels = sorted({label for series in stats for label, _ in series.labels_and_pass})
    columns = [*_BEFORE_LABELS, *map(_column_for, labels), *_AFTER_LABELS]
    records = [record for series in stats for record in _records(series, labels)]
    records.sort(key=operator.itemgetter(columns.index("time")))
    frame = pandas.DataFrame.from_records(records, columns=columns)
    for name in ("step", "rank"):  # or one missing value would make them floats
        index = columns.index(name)
        frame[name] = pandas.array([record[index] for record in records], "Int64")
    frame["time"] = pandas.to_datetime(frame["time"], unit="ns", utc=True)
    return frame


def _column_for(label: str) -> str:
    is_taken = label in _BEFORE_LABELS or label in _AFTER_LABELS
    return f"label_{label}" if is_taken else label


def _records(series: LoggedSeries, labels: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    own = dict(series.labels_and_pass)
    values = [own.get(label) for label in labels]
    for window in series.kept or ():
        try:
            summary = windows.summary_of(window)
        except ValueError:  # the run's warnings tell of it
            continue
        yield (
            series.name,
            window.step,
            window.time_ns,
            series.rank,
            series.process.attempt,
            *values,
            *measures(summary).values(),
            summary.last,
            windows.seconds_of(window),
            series.kind,
            series.unit,
        )
