"""What the writer and the reader of docs/reference/log-format.md agree on."""

from typing import Any, TypeVar

from asyncmon._summary.aggregation import Aggregation

T = TypeVar("T")

VERSION = 1
LINE_START = b'{"asyncmon":'

Record = dict[str, Any]  # one line

# A field of an event that has one of these names is set aside, under "data".
OWN_KEYS = frozenset(
    {"asyncmon", "event", "time_ns", "utc_offset", "step", "context", "data", "exact", "stat"}
)
AGGREGATIONS = {member.name.lower(): member for member in Aggregation}  # by column

EXEC_FAILED = "exec_failed"
"""The key of the event that takes back the end which was logged ahead of an `os.exec`."""


def typed(data: dict[str, Any], key: str, kind: type[T]) -> T | None:
    """The value under `key`, or None if it is of another kind. 1 and 1.0 pass for each other."""
    value = data.get(key)
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    elif kind is int and type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is kind else None
