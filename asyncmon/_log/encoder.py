"""Events and batches of windows, as the lines of docs/log-format.md."""

import functools
import json
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from asyncmon._events.event import Event
from asyncmon._events.names import RUN_START, STAT_EVENT
from asyncmon._log.format import AGGREGATIONS, OWN_KEYS, VERSION, Record
from asyncmon._log.text import encodable, simplify
from asyncmon._metrics.series.cell import StepSpan
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, TimedBlock, summarise
from asyncmon._metrics.series.stat_event import StatEvent
from asyncmon._metrics.series.window_batch import WindowBatch
from asyncmon._runtime import clock
from asyncmon._summary.aggregation import (
    DEFAULT_AGGREGATIONS,
    Aggregations,
    Kind,
    column_names,
    compute_columns,
)
from asyncmon._text.values import SECONDS

PIECE_BYTES = 2**20

_COLUMNS = frozenset({*AGGREGATIONS, "nonfinite"})
_FOR_ONE_SAMPLE = {"count": 1.0, "stddev": 0.0}  # every other column but the rate is the sample
# Controls and line separators that JSON allows, but that terminals and some tools obey.
_RAW = re.compile(rb"\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")

_encode_into = msgspec.json.Encoder().encode_into


def encode(items: Iterable[Event | WindowBatch]) -> Iterator[bytes]:
    """One line for each event and window, in pieces of about `PIECE_BYTES` that end with a line."""
    piece = bytearray()
    for record in _records(items):
        start = len(piece)
        try:
            _encode_into(record, piece, -1)
            # msgspec writes NaN as null, so any null that is no None needs a closer look.
            is_exact = piece.find(b"null", start) < 0 or _has_only_nones(record, piece[start:])
        except (OverflowError, RecursionError, TypeError, ValueError):
            is_exact = False
        if not is_exact:
            del piece[start:]
            _encode_into(_made_strict(record), piece, -1)
        piece += b"\n"
        if len(piece) >= PIECE_BYTES:
            yield _escaped(piece)
            piece = bytearray()
    if piece:
        yield _escaped(piece)


def _records(items: Iterable[Event | WindowBatch]) -> Iterator[Record]:
    contexts: dict[Hashable, dict[str, Any]] = {}
    for item in items:
        if isinstance(item, Event):
            yield _event_record(item, contexts)
        else:
            yield from _batch_records(item)


class _Layout(NamedTuple):
    """What the lines of one series share."""

    head: Record
    columns: list[str]
    head_of_one: Record  # for a window of one sample
    copies: list[str]  # the keys that then hold that sample


@functools.lru_cache(maxsize=4096)
def _layout(info: SeriesInfo, rank: int | None) -> _Layout:
    head: Record = {"asyncmon": VERSION, "event": STAT_EVENT, "time_ns": 0, "step": 0}
    head["stat"], head["start_ns"] = info.name, 0
    head |= _series_keys(dict(info.labels), info.unit, info.kind, info.scalar, rank)
    columns, of_one, copies = _columns(info.kind, info.declared_aggregations)
    return _Layout(head, columns, head | of_one, copies)


@functools.lru_cache(maxsize=256)
def _columns(kind: Kind, declared: Aggregations | None) -> tuple[list[str], Record, list[str]]:
    columns = column_names(DEFAULT_AGGREGATIONS[kind] if declared is None else declared)
    of_one = {name: _FOR_ONE_SAMPLE.get(name) for name in [*columns, "sample"]}
    return columns, of_one, [key for key in of_one if of_one[key] is None]


def _series_keys(
    labels: dict[str, str], unit: str | None, kind: Kind, scalar: bool, rank: int | None
) -> Record:
    # Without a kind, a reader takes what looks like a timer for one.
    is_plain = kind == "samples" and unit not in SECONDS
    keys: Record = {"labels": labels or None, "unit": unit, "kind": None if is_plain else kind}
    keys |= {"scalar": scalar or None, "rank": rank}
    return {key: value for key, value in keys.items() if value is not None}


def _batch_records(batch: WindowBatch) -> Iterator[Record]:
    offset, step, rank, made = batch.wall_offset, batch.step, batch.rank, batch.made
    for index, window in enumerate(batch.windows):
        if index in made:
            yield _event_record(made[index], {})
            continue
        info, parts, end = window.info, window.parts, window.end
        start = window.start if window.start < end else end
        head, columns, head_of_one, copies = _layout(info, rank)
        sample = parts[0] if len(parts) == 1 and "rate" not in columns else None
        paths = None
        if type(sample) is TimedBlock and sample.error is None:
            totals = {"count": 1, "total": sample.seconds, "self_time": sample.self_time}
            paths, sample = [{"path": sample.path, **totals}], sample.seconds
        if type(sample) is float and sample - sample == 0:  # most step windows: one finite sample
            record = head_of_one.copy()
            for key in copies:
                record[key] = sample
            if paths:
                record["paths"] = paths
        else:
            aggregate = summarise(parts)
            record = head | compute_columns(
                columns, aggregate.summary, end - start, info.kind, info.unit
            )
            _add_samples(record, aggregate, info.kind, end - start)
        record["time_ns"], record["start_ns"] = end + offset, start + offset
        if step is None:
            del record["step"]
        else:
            record["step"] = step
        if window.steps or batch.clock_shift_ns:
            _add_place(record, window.steps, batch.clock_shift_ns)
        yield record


def _add_place(record: Record, steps: StepSpan | None, clock_shift_ns: int) -> None:
    if steps is not None:
        record["first_step"] = steps.first_step
        if steps.restarts:
            record["restarts"] = steps.restarts
    if clock_shift_ns:
        record["clock_shift_ns"] = clock_shift_ns


def _add_samples(record: Record, aggregate: Aggregate, kind: Kind, span_ns: int) -> None:
    data = aggregate.summary
    weight_of_one = span_ns / 1e9 if kind == "gauge" else 1.0
    if data.count == 1 and not data.nonfinite and data.weight == weight_of_one:
        record["sample"] = data.last
    else:
        record["summary"] = data
    if aggregate.errors:
        record["errors"] = aggregate.errors
    if aggregate.paths:
        record["paths"] = aggregate.paths


def _event_record(event: Event, contexts: dict[Hashable, dict[str, Any]]) -> Record:
    time_ns, timestamp, context = event._stored_fields()
    origin = event._origin
    record: Record = {"asyncmon": VERSION, "event": event.name, "time_ns": time_ns}
    if (step := event.step) is not None:
        record["step"] = step
    if timestamp and (offset := timestamp.utcoffset()) is not None:
        record["utc_offset"] = offset.total_seconds()
    if isinstance(event, StatEvent):
        _add_window(record, event)
    elif OWN_KEYS.isdisjoint(data := event.data):
        record |= data
    else:
        for key, value in data.items():
            (record.setdefault("data", {}) if key in OWN_KEYS else record)[key] = value
    if event.name == RUN_START and (shift := clock.shift_ns()):  # its windows' are set against it
        record.setdefault("clock_shift_ns", shift)
    if context is None and origin:
        # Events in a row mostly have the very same objects bound, so read those once.
        same = (*origin, *map(id, origin.values()))
        if (context := contexts.get(same)) is None:
            context = contexts[same] = event.context
    if context:
        record["context"] = context
    return record


def _add_window(record: Record, event: StatEvent) -> None:
    record["stat"], record["start_ns"] = event.stat, event.start_ns
    if event.end_ns != event.time_ns:
        record["end_ns"] = event.end_ns
    record |= _series_keys(
        event.labels, event.unit, event.kind, event._source.is_scalar, event.rank
    )
    if event.slowest_rank is not None:
        record["slowest_rank"] = event.slowest_rank
    if event.merged:
        record["merged"] = True
    if (data := event._data_if_read()) is None:
        record |= event._columns()
    for key, value in (data or {}).items():
        stat, _, column = key.rpartition(".")
        if stat == event.stat and column in _COLUMNS:
            record[column] = value
        else:
            record.setdefault("data", {})[key] = value
    _add_samples(record, event._source.aggregate(), event.kind, event.end_ns - event.start_ns)
    _add_place(record, event._source.steps, event._source.clock_shift_ns)


def _has_only_nones(record: Record, line: bytearray) -> bool:
    return line.count(b"null") == sum([value is None for value in record.values()])


def _made_strict(record: Record) -> Record:
    """Stand-ins for what strict JSON cannot hold, with the true values under `exact`."""
    for key in [key for key in record if not isinstance(key, str) or encodable(key) != key]:
        record.setdefault("data", {})[key] = record.pop(key)
    strict, exact = {}, {}
    for key, value in record.items():
        if "stat" in record and key in ("summary", "paths"):
            value = json.loads(json.dumps(msgspec.to_builtins(value)))
        strict[key] = simplify(value, nonfinite=lambda _: None)
        if strict[key] != (true_value := simplify(value, str, float)):
            exact[key] = json.dumps(true_value, separators=(",", ":"))
    return strict | {"exact": exact} if exact else strict


def _escaped(piece: bytearray) -> bytes:
    if piece.isascii():
        return bytes(piece)
    return _RAW.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), bytes(piece))
