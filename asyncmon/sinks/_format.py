"""The log format of docs/log-format.md: events to lines."""

import functools
import json
from collections.abc import Hashable
from typing import Any

from asyncmon._events.event import Event
from asyncmon._metrics.aggregation import Aggregation
from asyncmon._metrics.stat_event import StatEvent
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
_CHUNK = 256  # events that are encoded together, and that one odd value slows down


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
