"""The folder's totals and its processes' levels, as the series that a scrape shows."""

from collections import Counter
from collections.abc import Sequence

from asyncmon._metrics.collecting import series_of
from asyncmon._metrics.series.gauge_cell import MERGE_RULES
from asyncmon._metrics.series.info import Key
from asyncmon._metrics.series.totals import Series
from asyncmon.remote._frame import Frame
from asyncmon.remote._table import Table, from_table, merge

_START_NS = 0  # the folder does not know since when its totals count


def merge_totals(totals: Table, live: Sequence[Frame]) -> list[Series]:
    """As `collect()` in one process, with the gauges and blocks in flight of the `live` frames.

    Raises `ValueError` if no samples can have given one of the tables.
    """
    levels = _joined_gauges(live)
    in_flight = Counter[Key]()
    for header, _ in live:
        in_flight.update({info.key: count for info, count in header.in_flight})
    table = merge([totals, *(frame.table for frame in live)])
    return [
        series_of(info, samples, _START_NS, in_flight[info.key], levels)
        for info, samples in from_table(table)
        if info.kind != "gauge" or info.key in levels
    ]


def _joined_gauges(live: Sequence[Frame]) -> dict[Key, float]:
    """Each gauge's values as one, by the rule of the first frame that has it."""
    rules: dict[Key, str] = {}
    values: dict[Key, list[float]] = {}
    for header, _ in live:
        for info, value in header.gauges:
            key = info.key
            rules.setdefault(key, info.merge or "sum")
            values.setdefault(key, []).append(value)
    return {key: MERGE_RULES[rule](values[key]) for key, rule in rules.items()}
