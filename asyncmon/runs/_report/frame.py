"""A run's windows as a pandas DataFrame."""

import importlib
from collections.abc import Sequence
from typing import Any

from asyncmon._log import windows as stored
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
    """For series that kept their windows."""
    pandas = require_pandas()
    keys = sorted({key for each in stats for key, _ in each.labels_and_pass})
    taken = {*_BEFORE_LABELS, *_AFTER_LABELS}
    columns = [*_BEFORE_LABELS, *(f"label_{k}" if k in taken else k for k in keys), *_AFTER_LABELS]
    records: list[tuple[Any, ...]] = []
    for series in stats:
        labels = list(map(dict(series.labels_and_pass).get, keys))
        for window in series.kept or ():
            try:
                summary = stored.summary_of(window)
            except ValueError:  # the run's warnings tell of it
                continue
            place = series.name, window.step, window.time_ns, series.rank, series.process.attempt
            more = summary.last, stored.seconds_of(window), series.kind, series.unit
            records.append((*place, *labels, *measures(summary).values(), *more))
    records.sort(key=lambda record: record[2])
    frame = pandas.DataFrame.from_records(records, columns=columns)
    for index, name in ((1, "step"), (3, "rank")):  # or one missing value would make them floats
        frame[name] = pandas.array([record[index] for record in records], "Int64")
    frame["time"] = pandas.to_datetime(frame["time"], unit="ns", utc=True)
    return frame
