"""The records of docs/log-format.md, back to events."""

import functools
import json
from datetime import datetime, timedelta, timezone
from typing import Any

from asyncmon._events.event import Event
from asyncmon._metrics.aggregation import Aggregation, Aggregations
from asyncmon._metrics.samples import Closed
from asyncmon._metrics.stat_event import StatEvent
from asyncmon._metrics.summary import Summary
from asyncmon._runtime.checks import brief

VERSION = 1

Record = dict[str, Any]

_AGGREGATIONS = {each.name.lower(): each for each in Aggregation}
_STEP_TYPES = (int, type(None))

_new = object.__new__


class NewerFormatError(ValueError):
    """No line of such a log can be trusted, so this is never skipped."""


def is_ours(record: Record) -> bool:
    """A structlog line may have a field named `asyncmon` too."""
    return "asyncmon" in record and ("time_ns" in record or type(record["asyncmon"]) is int)


def restore(record: Record) -> None:
    """Check a record's version, and put back the values that JSON could not hold."""
    if (version := record["asyncmon"]) != VERSION:
        if type(version) is not int:
            held = f"the {type(version).__name__} {brief(version)}"
            raise ValueError(f"its 'asyncmon' key holds {held}, not a version number")
        raise NewerFormatError(
            f"it is in asyncmon log format {brief(version)}, and this version reads format "
            f"{VERSION}; upgrade asyncmon"
        )
    if "exact" in record:
        try:
            record |= {key: json.loads(text) for key, text in record.pop("exact").items()}
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"its 'exact' key holds a wrong value ({error})") from None
    # A tool that rewrites a log, such as pandas, may turn 1 into 1.0.
    for key in ("step", "rank", "time_ns", "start_ns") if "stat" in record else ("step", "time_ns"):
        if type(value := record.get(key)) is float and value.is_integer():
            record[key] = int(value)


def decode(record: Record) -> Event:
    """The event of a record, which is used up. Raises `ValueError` for a damaged one."""
    restore(record)
    take = record.pop
    take("asyncmon")
    try:
        event = _new(StatEvent) if "stat" in record else _new(Event)
        event.name = name = take("event")
        event._time_ns = time_ns = take("time_ns")
        event._bus_step = step = take("step", None)
        event._origin = None
        if type(name) is not str or type(time_ns) is not int or type(step) not in _STEP_TYPES:
            raise TypeError("event must be text, and time_ns and step whole numbers")
        if "context" in record:
            event._context = {**take("context")}
        if "utc_offset" in record:
            event._timestamp = _zoned(time_ns, take("utc_offset"))
        set_aside = take("data", None)
        event._data = _read_window(record, event) if type(event) is StatEvent else record
        if set_aside is not None:
            event._data |= set_aside
            event._step = step  # a `step` field need not be the event's step
    except KeyError as error:
        raise ValueError(f"it lacks the key {error}") from None
    except (AttributeError, OverflowError, TypeError) as error:
        raise ValueError(f"one of asyncmon's own keys holds a wrong value ({error})") from None
    return event


def _zoned(time_ns: int, utc_offset: object) -> datetime:
    if not isinstance(utc_offset, int | float) or not abs(utc_offset) < 86_400:
        raise ValueError(f"utc_offset must be seconds, under a day, not {brief(utc_offset)}")
    epoch = datetime.fromtimestamp(0, timezone(timedelta(seconds=utc_offset)))
    return epoch + timedelta(microseconds=time_ns // 1000)


def _read_window(record: Record, event: StatEvent) -> Record:
    """Fill in `event`, and return its data."""
    take = record.pop
    event.stat = stat = take("stat")
    event.start_ns = start_ns = take("start_ns")
    event.end_ns = end_ns = take("end_ns", event._time_ns)
    event.labels = labels = take("labels", {})
    event.unit = take("unit", None)
    if not (type(stat) is str and type(start_ns) is type(end_ns) is int and type(labels) is dict):
        raise TypeError("stat must be text, labels an object, and its times whole numbers")
    if "rank" in record or "merged" in record or "slowest_rank" in record:
        event.rank, event.slowest_rank = take("rank", None), take("slowest_rank", None)
        event.merged = take("merged", False)
    if "sample" in record:
        event._samples = Closed([float(take("sample"))])
    else:
        event._samples = Closed(Summary.from_dict(take("summary")))
    keys, event.aggregations = _layout(stat, *record)
    event._has_data = True
    return dict(zip(keys, record.values()))  # noqa: B905 (the keyword is slow)


@functools.lru_cache(maxsize=4096)
def _layout(stat: str, *columns: str) -> tuple[list[str], Aggregations]:
    aggregations = tuple(_AGGREGATIONS[each] for each in columns if each in _AGGREGATIONS)
    return [f"{stat}.{each}" for each in columns], aggregations
