"""What the writer and the reader of docs/log-format.md agree on."""

from typing import Any

from asyncmon._metrics.aggregation import Aggregation

VERSION = 1
LINE_START = '{"asyncmon":'
RUN_START = "asyncmon.run.start"

Record = dict[str, Any]  # one line

# A field of an event that has one of these names is set aside, under "data".
OWN_KEYS = frozenset(
    {"asyncmon", "event", "time_ns", "utc_offset", "step", "context", "data", "exact", "stat"}
)
AGGREGATIONS = {each.name.lower(): each for each in Aggregation}  # by column
