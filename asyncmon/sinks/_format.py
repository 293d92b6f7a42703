"""The log format of docs/log-format.md: events to lines, and records back to events.

Like pickling, it reads and sets an event's private state. What JSON held needs no second check.
"""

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

_new = object.__new__


def encode(events: list[Event]) -> bytes:
    """One line for each event."""
    records = list(map(_record, events))
    try:
        # Starting the encoder costs more than a record does, so it gets them all at once.
        pieces = encode_strictly(records)[1:-1].split("}," + LINE_START)
        if len(pieces) == len(records):  # or else a nested value looks like the start of a line
            return json_bytes(("}\n" + LINE_START).join(pieces) + "\n") if records else b""
    except _NOT_STRICT:
        pass
    return b"".join(map(_line, records))


def _record(event: Event) -> Record:
    record: Record = {"asyncmon": VERSION, "event": event.name, "time_ns": event.time_ns}
    if event._timestamp is not None and (offset := event._timestamp.utcoffset()) is not None:
        record["utc_offset"] = offset.total_seconds()
    if (step := event.step) is not None:
        record["step"] = step
    if isinstance(event, StatEvent):
        _add_window(record, event)
    elif _OWN_KEYS.isdisjoint(data := event.data):
        record |= data
    else:
        for key, value in data.items():
            (record.setdefault("data", {}) if key in _OWN_KEYS else record)[key] = value
    if context := event.context:
        record["context"] = context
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
    for key, value in event.data.items():
        stat, _, column = key.rpartition(".")
        if stat == event.stat and column in _COLUMNS:
            record[column] = value
        else:
            record.setdefault("data", {})[key] = value
    summary = event.summary
    if summary.count == 1 and not (summary.weighted or summary.nonfinite):
        record["sample"] = summary.last
    else:
        record["summary"] = summary.to_dict()


def _line(record: Record) -> bytes:
    try:
        return json_bytes(encode_strictly(record) + "\n")
    except _NOT_STRICT:
        return json_bytes(encode_strictly(_made_strict(record)) + "\n")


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
    version = record.pop("asyncmon")
    if version != VERSION:
        raise NewerFormatError(
            f"it is in asyncmon log format {brief(version)}, and this version reads format "
            f"{VERSION}; upgrade asyncmon"
        )
    try:
        return _decode(record)
    except KeyError as error:
        raise ValueError(f"it lacks the key {error}") from None
    except (AttributeError, OverflowError, TypeError) as error:
        raise ValueError(f"one of asyncmon's own keys holds a wrong value ({error})") from None


def _decode(record: Record) -> Event:
    take = record.pop
    if "exact" in record:
        record |= {key: json.loads(text) for key, text in take("exact").items()}
    event = _new(StatEvent) if "stat" in record else _new(Event)
    event.name = name = take("event")
    event._time_ns = time_ns = take("time_ns")
    event._bus_step = step = take("step", None)
    event._origin = None
    if not (type(name) is str and type(time_ns) is int and (step is None or type(step) is int)):
        raise TypeError("event must be text, and time_ns and step whole numbers")
    if "context" in record:
        event._context = {**take("context")}
    if "utc_offset" in record:
        zone = timezone(timedelta(seconds=take("utc_offset")))
        since_epoch = timedelta(microseconds=time_ns // 1000)
        event._timestamp = datetime.fromtimestamp(0, zone) + since_epoch
    set_aside = take("data", None)
    if type(event) is StatEvent:
        _read_window(record, event)
    else:
        event._data = record
    if set_aside is not None:
        event._data = event._data | set_aside
        event._step = step  # a `step` field need not be the event's step
    return event


def _read_window(record: Record, event: StatEvent) -> None:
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
    event._data, event._has_data = dict(zip(keys, record.values(), strict=False)), True


@functools.lru_cache(maxsize=4096)
def _layout(stat: str, *columns: str) -> tuple[list[str], Aggregations]:
    aggregations = tuple(_AGGREGATIONS[each] for each in columns if each in _AGGREGATIONS)
    return [f"{stat}.{each}" for each in columns], aggregations
