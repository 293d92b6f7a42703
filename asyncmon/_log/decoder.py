"""The records of docs/reference/log-format.md, back to events."""

import functools
import json
from datetime import datetime, timedelta, timezone
from typing import get_args

import msgspec

from asyncmon._events.event import Event
from asyncmon._log.format import AGGREGATIONS, VERSION, Record
from asyncmon._metrics.series.cell import StepSpan
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, Part, PathTotals, summarise
from asyncmon._metrics.series.stat_event import StatEvent, WindowSource
from asyncmon._runtime.checks import brief
from asyncmon._summary.aggregation import FOR_TIMERS, Kind
from asyncmon._summary.summary import Summary

_STEP_TYPES = (int, type(None))
_WHOLE_IN_EVENT = ("step", "time_ns")
_WHOLE_IN_WINDOW = ("step", "time_ns", "start_ns", "rank")


class NewerFormatError(ValueError):
    """No line of such a log can be trusted, so this is never skipped."""


def is_ours(record: Record) -> bool:
    """Whether asyncmon wrote it. A structlog line may have a field named `asyncmon` too."""
    return "asyncmon" in record and ("time_ns" in record or type(record["asyncmon"]) is int)


def restore(record: Record) -> None:
    """Check a record's version, and put back the values that JSON could not hold."""
    version = record["asyncmon"]
    if version != VERSION:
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
    whole_keys = _WHOLE_IN_WINDOW if "stat" in record else _WHOLE_IN_EVENT
    for key in whole_keys:
        value = record.get(key)
        if type(value) is float and value.is_integer():
            record[key] = int(value)


def decode(record: Record) -> Event:
    """The event of a record, which is used up. Raises `ValueError` for a damaged one."""
    restore(record)
    take = record.pop
    take("asyncmon")
    try:
        name = take("event")
        time_ns = take("time_ns")
        step = take("step", None)
        if type(name) is not str or type(time_ns) is not int or type(step) not in _STEP_TYPES:
            raise TypeError("event must be text, and time_ns and step whole numbers")
        context = None
        if "context" in record:
            context = {**take("context")}
        timestamp = None
        if "utc_offset" in record:
            timestamp = _zoned(time_ns, take("utc_offset"))
        set_aside = take("data", None)
        if "stat" in record:
            event: Event = _read_window(record, time_ns, step)
            event.name = name
        else:
            event = Event._unchecked(name, record, time_ns, step, None)
        if set_aside is not None:
            event.data.update({**set_aside})
        if context or timestamp or set_aside:  # a `step` field need not be the event's step
            event._restore(context, timestamp, step)
    except KeyError as error:
        raise ValueError(f"it lacks the key {error}") from None
    except (AttributeError, OverflowError, TypeError, msgspec.ValidationError) as error:
        raise ValueError(f"one of asyncmon's own keys holds a wrong value ({error})") from None
    return event


def _zoned(time_ns: int, utc_offset: object) -> datetime:
    if not isinstance(utc_offset, int | float) or not abs(utc_offset) < 86_400:
        raise ValueError(f"utc_offset must be seconds, under a day, not {brief(utc_offset)}")
    epoch = datetime.fromtimestamp(0, timezone(timedelta(seconds=utc_offset)))
    return epoch + timedelta(microseconds=time_ns // 1000)


def _read_window(record: Record, time_ns: int, step: int | None) -> StatEvent:
    """Take the format's own keys out of the record. Those that remain are the stat's columns."""
    take = record.pop
    stat = take("stat")
    start_ns = take("start_ns")
    end_ns = take("end_ns", time_ns)
    labels = take("labels", {})
    has_whole_times = type(start_ns) is int and type(end_ns) is int
    if type(stat) is not str or type(labels) is not dict or not has_whole_times:
        raise TypeError("stat must be text, labels an object, and its times whole numbers")
    unit = take("unit", None)
    kind = take("kind", None)
    scalar = take("scalar", False)
    rank = take("rank", None)
    slowest_rank = take("slowest_rank", None)
    merged = take("merged", False)
    clock_shift_ns = take("clock_shift_ns", 0)
    steps = None
    if "first_step" in record:
        steps = StepSpan(take("first_step"), take("restarts", 0))

    part: Part
    if "sample" in record:
        part = float(take("sample"))
        if kind == "gauge":  # it held that value for the whole window
            part = part, max(end_ns - start_ns, 1) / 1e9
    else:
        part = Aggregate(Summary.from_dict(take("summary")))
    if "errors" in record or "paths" in record:
        errors = msgspec.convert(take("errors", None), dict[str, int] | None)
        paths = msgspec.convert(take("paths", None), list[PathTotals] | None)
        part = Aggregate(summarise([part]).summary, errors, paths)

    keys, info = _keys_and_info(stat, unit, kind, scalar, *record)
    data = dict(zip(keys, record.values()))  # noqa: B905 (the keyword is slow)
    source = WindowSource(info, [part], False, steps, clock_shift_ns)
    event = StatEvent._of_window(source, start_ns, end_ns, step, None, data)
    event.labels = labels
    event.rank = rank
    event.slowest_rank = slowest_rank
    event.merged = merged
    if end_ns != time_ns:
        event.time_ns = time_ns
    return event


@functools.lru_cache(maxsize=4096)
def _keys_and_info(
    stat: str, unit: str | None, kind: Kind | None, scalar: bool, *columns: str
) -> tuple[list[str], SeriesInfo]:
    """The columns' keys in an event's data, and the series that such a line is of."""
    aggregations = tuple(AGGREGATIONS[column] for column in columns if column in AGGREGATIONS)
    if kind is None:
        looks_like_timer = unit == "s" and aggregations == FOR_TIMERS
        kind = "timer" if looks_like_timer else "samples"
    elif kind not in get_args(Kind):
        raise TypeError(f"kind must be one of {get_args(Kind)}")
    info = SeriesInfo(stat, (), kind, unit, aggregations, scalar=scalar)
    return [f"{stat}.{column}" for column in columns], info
