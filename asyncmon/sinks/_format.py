"""The log format of docs/log-format.md: events to lines, and records back to events.

Like pickling, it reads and sets an event's private state. What JSON held needs no second check.
"""

import functools
import json
from collections.abc import Hashable
from datetime import datetime, timedelta, timezone
from typing import Any

from asyncmon._events.event import Event
from asyncmon._metrics.aggregation import Aggregation, Aggregations
from asyncmon._metrics.samples import Closed
from asyncmon._metrics.stat_event import StatEvent
from asyncmon._metrics.summary import Summary
from asyncmon._runtime.checks import brief
from asyncmon.sinks._text import encodable, encode_strictly, json_bytes, simplify

VERSION = 1
LINE_START = '{"asyncmon":'

Record = dict[str, Any]

_OWN_KEYS = frozenset(
    {"asyncmon", "event", "time_ns", "utc_offset", "step", "context", "data", "exact", "stat"}
)
_OPTIONAL = ("labels", "unit", "rank", "slowest_rank")
_AGGREGATIONS = {each.name.lower(): each for each in Aggregation}
_COLUMNS = frozenset({*_AGGREGATIONS, "nonfinite"})
_NOT_STRICT = (ValueError, TypeError, RecursionError)
_STEP_TYPES = (int, type(None))
_CHUNK = 256  # events that are encoded together, and that one odd value slows down

_new = object.__new__


def encode(events: list[Event]) -> bytes:
    """One line for each event."""
    chunks = []
    for start in range(0, len(events), _CHUNK):
        chunk = events[start : start + _CHUNK]
        try:
            chunks.append(_lines_together(chunk))
        except _NOT_STRICT:
            chunks += map(_line_alone, chunk)
    return b"".join(chunks)


def _lines_together(events: list[Event]) -> bytes:
    """What `_line_alone` gives for each, but faster. It may raise one of `_NOT_STRICT`."""
    # Starting the encoder costs more than a small event does, so it gets them all at once. If a
    # value has this separator in it too, there are too many pieces, and `zip` raises.
    bodies = encode_strictly(list(map(_fields, events)))[2:-2].split("},{")
    endings: dict[Hashable, str] = {}
    lines = []
    for event, body in zip(events, bodies, strict=True):
        # Events in a row mostly have the very same objects bound, so read those once.
        origin = event._origin
        same: Hashable = None
        if event._context is not None:
            same = id(event._context)
        elif origin:
            same = (*origin, *map(id, origin.values()))
        if (ending := endings.get(same)) is None:
            context = event.context
            ending = f',"context":{encode_strictly(context)}}}\n' if context else "}\n"
            endings[same] = ending
        step = "" if (number := event.step) is None else f',"step":{number}'
        lines.append(f"{_opening(event.name)}{event._time_ns}{step}{body and ','}{body}{ending}")
    return json_bytes("".join(lines))


@functools.lru_cache(maxsize=4096)
def _opening(name: str) -> str:
    return f'{LINE_START}{VERSION},"event":{encode_strictly(name)},"time_ns":'


def _line_alone(event: Event) -> bytes:
    record: Record = {"asyncmon": VERSION, "event": event.name, "time_ns": event.time_ns}
    if event.step is not None:
        record["step"] = event.step
    record |= _fields(event)
    if event.context:
        record["context"] = event.context
    try:
        return json_bytes(encode_strictly(record) + "\n")
    except _NOT_STRICT:
        return json_bytes(encode_strictly(_made_strict(record)) + "\n")


def _fields(event: Event) -> Record:
    """All of a line between its step and its context."""
    record: Record = {}
    if event._timestamp is not None and (offset := event._timestamp.utcoffset()) is not None:
        record["utc_offset"] = offset.total_seconds()
    if isinstance(event, StatEvent):
        _add_window(record, event)
    elif _OWN_KEYS.isdisjoint(data := event._data):
        return record | data if record else data
    else:
        for key, value in data.items():
            (record.setdefault("data", {}) if key in _OWN_KEYS else record)[key] = value
    return record


def _add_window(record: Record, event: StatEvent) -> None:
    record["stat"], record["start_ns"] = event.stat, event.start_ns
    if event.end_ns != event.time_ns:
        record["end_ns"] = event.end_ns
    for name in _OPTIONAL:
        if (value := getattr(event, name)) not in (None, {}):
            record[name] = value
    if event.merged:
        record["merged"] = True
    if event._has_data:  # someone may have changed it
        for key, value in event.data.items():
            stat, _, column = key.rpartition(".")
            if stat == event.stat and column in _COLUMNS:
                record[column] = value
            else:
                record.setdefault("data", {})[key] = value
    else:
        record |= event._columns()
    summary = event.summary
    if summary.count == 1 and not (summary.weighted or summary.nonfinite):
        record["sample"] = summary.last
    else:
        record["summary"] = summary.to_dict()


def _made_strict(record: Record) -> Record:
    """Stand-ins for what strict JSON cannot hold, with the true values under `exact`."""
    for key in [key for key in record if not isinstance(key, str) or encodable(key) != key]:
        record.setdefault("data", {})[key] = record.pop(key)
    strict, exact = {}, {}
    for key, value in record.items():
        strict[key] = simplify(value, nonfinite=lambda _: None)
        if strict[key] != (true_value := simplify(value, str, float)):
            exact[key] = json.dumps(true_value, separators=(",", ":"))
    return strict | {"exact": exact} if exact else strict


class NewerFormatError(ValueError):
    """No line of such a log can be trusted, so this is never skipped."""


def decode(record: Record) -> Event:
    """The event of a record, which is used up. Raises `ValueError` for a damaged one."""
    take = record.pop
    if (version := take("asyncmon")) != VERSION:
        if type(version) is not int:
            raise ValueError(f"its 'asyncmon' key holds {brief(version)}, not a version number")
        raise NewerFormatError(
            f"it is in asyncmon log format {brief(version)}, and this version reads format "
            f"{VERSION}; upgrade asyncmon"
        )
    try:
        if "exact" in record:
            record |= {key: json.loads(text) for key, text in take("exact").items()}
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
