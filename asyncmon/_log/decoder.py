"""The records of docs/log-format.md, back to events."""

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
        name, time_ns, step = take("event"), take("time_ns"), take("step", None)
        if type(name) is not str or type(time_ns) is not int or type(step) not in _STEP_TYPES:
            raise TypeError("event must be text, and time_ns and step whole numbers")
        context = {**take("context")} if "context" in record else None
        timestamp = _zoned(time_ns, take("utc_offset")) if "utc_offset" in record else None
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
    take = record.pop
    stat, start_ns, end_ns = take("stat"), take("start_ns"), take("end_ns", time_ns)
    labels, unit, kind = take("labels", {}), take("unit", None), take("kind", None)
    if not (type(stat) is str and type(start_ns) is type(end_ns) is int and type(labels) is dict):
        raise TypeError("stat must be text, labels an object, and its times whole numbers")
    ranks = take("rank", None), take("slowest_rank", None), take("merged", False)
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
    steps = None
    if "first_step" in record:
        steps = StepSpan(take("first_step"), take("restarts", 0))
    clock_shift_ns = take("clock_shift_ns", 0)
    keys, info = _layout(stat, unit, kind, take("scalar", False), *record)
    data = dict(zip(keys, record.values()))  # noqa: B905 (the keyword is slow)
    source = WindowSource(info, [part], False, steps, clock_shift_ns)
    event = StatEvent._of_window(source, start_ns, end_ns, step, None, data)
    event.labels = labels
    event.rank, event.slowest_rank, event.merged = ranks
    if end_ns != time_ns:
        event.time_ns = time_ns
    return event


@functools.lru_cache(maxsize=4096)
def _layout(
    stat: str, unit: str | None, kind: Kind | None, scalar: bool, *columns: str
) -> tuple[list[str], SeriesInfo]:
    aggregations = tuple(AGGREGATIONS[each] for each in columns if each in AGGREGATIONS)
    if kind is None:
        kind = "timer" if unit == "s" and aggregations == FOR_TIMERS else "samples"
    elif kind not in get_args(Kind):
        raise TypeError(f"kind must be one of {get_args(Kind)}")
    info = SeriesInfo(stat, (), kind, unit, aggregations, scalar=scalar)
    return [f"{stat}.{each}" for each in columns], info
