"""Whole totals as frames, for a reader that shows several processes and absorbs none of them."""

from collections import Counter
from collections.abc import Sequence

from asyncmon._metrics.collecting import series_of
from asyncmon._metrics.series.gauge_cell import MERGE_RULES
from asyncmon._metrics.series.info import Key
from asyncmon._metrics.series.totals import Series
from asyncmon.remote._frame import Frame, Header
from asyncmon.remote._table import from_table, merge


def merge_ended(frames: Sequence[Frame]) -> Frame:
    """One frame that stands for these, whose processes have all ended."""
    start_ns = min([frame.header.start_ns for frame in frames], default=0)
    return Frame(Header(start_ns=start_ns), merge([frame.table for frame in frames]))


def merge_totals(live: Sequence[Frame], ended: Sequence[Frame] = ()) -> list[Series]:
    """As `collect()` in one process. Only the `live` frames' gauges and blocks in flight count.

    Raises `ValueError` if no samples can have given one of the frames.
    """
    values: dict[Key, tuple[str, list[float]]] = {}
    in_flight = Counter[Key]()
    for header, _ in live:
        for info, value in header.gauges:
            values.setdefault(info.key, (info.merge or "sum", []))[1].append(value)
        in_flight.update({info.key: count for info, count in header.in_flight})
    levels = {key: MERGE_RULES[rule](numbers) for key, (rule, numbers) in values.items()}
    header, table = merge_ended([*ended, *live])
    return [
        series_of(info, samples, header.start_ns, in_flight[info.key], levels)
        for info, samples in from_table(table)
        if info.kind != "gauge" or info.key in levels
    ]
