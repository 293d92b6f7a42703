"""Events from the JSON lines of structlog, and of trainers that log a dict for each step."""

import math
import re
from datetime import datetime
from typing import Any

from asyncmon._events.event import Event
from asyncmon._log.other_formats import TRAINER_STATE

NAMELESS = "log"
"""The name of a row that has none."""
STEP_KEYS = (
    "step",
    "global_step",
    "_step",
    "iteration",
    "iter",
    "current_steps",
    "num_updates",
    "train/global_step",
    "trainer/global_step",
)

_NAME_KEYS = ("event", "message", "msg")
_TIME_KEYS = ("timestamp", "@timestamp", "time", "ts", "_timestamp")
_STEP_KEY_SET = frozenset(STEP_KEYS)
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d\d?)?|nan|-?inf", re.IGNORECASE)
# As seconds, milliseconds, microseconds or nanoseconds, a number is a date from 1973 to 5138.
_EARLIEST = 10**8
_LATEST = 10**11


def decode_foreign(record: dict[str, Any]) -> Event:
    """The event of a record, which is used up. Without a time, `time_ns` is 0."""
    time_ns = 0
    for key in _TIME_KEYS:
        if key in record:
            time_ns = _time_ns(record[key])
            if time_ns:
                del record[key]
                break
    step = None if _STEP_KEY_SET.isdisjoint(record) else _step(record)
    for key in _NAME_KEYS:
        if key in record:
            return Event._unchecked(str(record.pop(key)), record, time_ns, step, None)
    if "log_history" in record:
        raise ValueError(TRAINER_STATE)
    if not time_ns and step is None and record.keys().isdisjoint(("level", "epoch")):
        raise ValueError("it has no 'event' key, nor a time, nor a number as its 'step'")
    return Event._unchecked(NAMELESS, record, time_ns, step, None)


def number_in(text: str) -> float | None:
    """For a trainer that formats its numbers. "007" is none."""
    return float(text) if _NUMBER.fullmatch(text.strip()) else None


def _step(record: dict[str, Any]) -> int | None:
    for key in STEP_KEYS:
        if key in record:
            value = record[key]
            if type(value) is str:
                value = number_in(value)
            if type(value) is int or (type(value) is float and value.is_integer()):
                return int(value)
    return None


def _time_ns(value: object) -> int:
    """From ISO 8601 or a Unix time. 0 for anything else."""
    if isinstance(value, str):
        try:
            return round(datetime.fromisoformat(value).timestamp() * 1e6) * 1000
        except (OSError, OverflowError, ValueError):
            return 0
    if isinstance(value, int | float) and _EARLIEST <= value < math.inf:
        for per_second in (1, 10**3, 10**6, 10**9):
            if value < _LATEST * per_second:
                return round(value * (10**9 // per_second))
    return 0
