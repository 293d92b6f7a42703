"""Events and batches of windows, as the lines of docs/reference/log-format.md."""

import functools
import json
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import msgspec

from asyncmon._events.event import Event
from asyncmon._events.names import RUN_START, STAT_EVENT
from asyncmon._log.format import AGGREGATIONS, OWN_KEYS, VERSION, Record
from asyncmon._log.text import encodable, escape_controls, simplify
from asyncmon._metrics.series.cell import StepSpan, Window
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, PathTotals, TimedBlock, summarise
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

_GAP = msgspec.Raw(b"\0")  # in the place of a value; JSON has no such byte

_encode = msgspec.json.Encoder().encode
_encode_into = msgspec.json.Encoder().encode_into


def encode(items: Iterable[Event | WindowBatch]) -> Iterator[bytes]:
    """One line for each event and window, in pieces of about `PIECE_BYTES` that end with a line."""
    piece = bytearray()
    for record in _records(items):
        if isinstance(record, bytes):
            piece += record
        else:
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


def _records(items: Iterable[Event | WindowBatch]) -> Iterator[Record | bytes]:
    """Some are whole lines already."""
    contexts: dict[Hashable, dict[str, Any]] = {}
    for item in items:
        if isinstance(item, Event):
            yield _event_record(item, contexts)
        else:
            yield from _batch_records(item)


class _Layout(msgspec.Struct, gc=False):
    """What the lines of one series share.

    Most step windows hold one finite sample, which is then nearly every column. Their line is
    filled in from a pattern, so that the sample is printed once and the keys not at all.
    """

    head: Record
    """The keys that come first. Its times and its step only hold their places."""
    columns: list[str]
    pattern: bytes | None
    """Takes the end, the step with its key, the start, the columns and any further keys."""
    around_sample: list[bytes]
    """Joined by the sample, these are the columns."""


@functools.lru_cache(maxsize=4096)
def _layout(info: SeriesInfo, rank: int | None) -> _Layout:
    head: Record = {
        "asyncmon": VERSION,
        "event": STAT_EVENT,
        "time_ns": 0,
        "step": 0,
        "stat": info.name,
        "start_ns": 0,
    }
    head |= _series_keys(dict(info.labels), info.unit, info.kind, info.scalar, rank)
    columns, around_sample = _columns(info.kind, info.declared_aggregations)
    pattern = None if "rate" in columns else _pattern_of(head)
    return _Layout(head, columns, pattern, around_sample)


@functools.lru_cache(maxsize=256)
def _columns(kind: Kind, declared: Aggregations | None) -> tuple[list[str], list[bytes]]:
    """The part of a `_Layout` that many series share."""
    columns = column_names(DEFAULT_AGGREGATIONS[kind] if declared is None else declared)
    of_one = {name: _FOR_ONE_SAMPLE.get(name, _GAP) for name in [*columns, "sample"]}
    return columns, _keys_of(of_one).split(bytes(_GAP))


def _pattern_of(head: Record) -> bytes | None:
    try:
        text = _encode(head | {"time_ns": _GAP, "step": _GAP, "start_ns": _GAP})
    except ValueError:  # a name has a lone surrogate
        return None
    before_end, _, before_start, rest = text.replace(b"%", b"%%").split(bytes(_GAP))
    return before_end + b"%d%b" + before_start + b"%d" + rest.removesuffix(b"}") + b"%b%b}\n"


def _keys_of(record: Record) -> bytes:
    """As they go on a line that has begun."""
    return b"," + _encode(record)[1:-1]


def _series_keys(
    labels: dict[str, str], unit: str | None, kind: Kind, scalar: bool, rank: int | None
) -> Record:
    keys: Record = {}
    if labels:
        keys["labels"] = labels
    if unit is not None:
        keys["unit"] = unit
    # Without a kind, a reader takes what looks like a timer for one.
    if kind != "samples" or unit in SECONDS:
        keys["kind"] = kind
    if scalar:
        keys["scalar"] = scalar
    if rank is not None:
        keys["rank"] = rank
    return keys


def _batch_records(batch: WindowBatch) -> Iterator[Record | bytes]:
    """What the batch's events would give, without making those events."""
    for index, window in enumerate(batch.windows):
        if index in batch.made:
            yield _event_record(batch.made[index], {})
            continue
        layout = _layout(window.info, batch.rank)
        yield _line_of_one(window, layout, batch) or _window_record(window, layout, batch)


def _line_of_one(window: Window, layout: _Layout, batch: WindowBatch) -> bytes:
    """Empty unless the window holds one finite sample, and strict JSON can hold the rest."""
    if len(window.parts) != 1 or layout.pattern is None:
        return b""
    sample = window.parts[0]
    further: Record = {}
    if type(sample) is TimedBlock and sample.error is None:
        if sample.path is not None:
            further["paths"] = [PathTotals(sample.path, 1, sample.seconds, sample.self_time)]
        sample = sample.seconds
    if type(sample) is not float or sample - sample != 0:  # `isfinite`, without the call
        return b""
    if window.steps or batch.clock_shift_ns:
        _add_place(further, window.steps, batch.clock_shift_ns)
    try:
        further_keys = _keys_of(further) if further else b""
        step_key = b"" if batch.step is None else b',"step":%d' % batch.step
    except ValueError:  # a path has a lone surrogate, or the step too many digits
        return b""
    end = window.end
    start = window.start if window.start < end else end
    offset = batch.wall_offset
    columns = _encode(sample).join(layout.around_sample)
    return layout.pattern % (end + offset, step_key, start + offset, columns, further_keys)


def _window_record(window: Window, layout: _Layout, batch: WindowBatch) -> Record:
    info = window.info
    start = min(window.start, window.end)
    span_ns = window.end - start
    aggregate = summarise(window.parts)
    values = compute_columns(layout.columns, aggregate.summary, span_ns, info.kind, info.unit)
    record = layout.head | values
    _add_samples(record, aggregate, info.kind, span_ns)
    record["time_ns"] = window.end + batch.wall_offset
    record["start_ns"] = start + batch.wall_offset
    if batch.step is None:
        del record["step"]
    else:
        record["step"] = batch.step
    _add_place(record, window.steps, batch.clock_shift_ns)
    return record


def _add_place(record: Record, steps: StepSpan | None, clock_shift_ns: int) -> None:
    if steps is not None:
        record["first_step"] = steps.first_step
        if steps.restarts:
            record["restarts"] = steps.restarts
    if clock_shift_ns:
        record["clock_shift_ns"] = clock_shift_ns


def _add_samples(record: Record, aggregate: Aggregate, kind: Kind, span_ns: int) -> None:
    summary = aggregate.summary
    weight_of_one = span_ns / 1e9 if kind == "gauge" else 1.0
    if summary.count == 1 and not summary.nonfinite and summary.weight == weight_of_one:
        record["sample"] = summary.last
    else:
        record["summary"] = summary
    if aggregate.errors:
        record["errors"] = aggregate.errors
    if aggregate.paths:
        record["paths"] = aggregate.paths


def _event_record(event: Event, contexts: dict[Hashable, dict[str, Any]]) -> Record:
    """`contexts` remembers those that were read for earlier events of the batch."""
    time_ns, timestamp, context = event._stored_fields()
    origin = event._origin
    record: Record = {"asyncmon": VERSION, "event": event.name, "time_ns": time_ns}
    if (step := event.step) is not None:
        record["step"] = step
    if timestamp:
        offset = timestamp.utcoffset()
        if offset is not None:
            record["utc_offset"] = offset.total_seconds()

    if isinstance(event, StatEvent):
        _add_window(record, event)
    else:
        data = event.data
        if OWN_KEYS.isdisjoint(data):
            record |= data
        else:
            for key, value in data.items():
                if key in OWN_KEYS:
                    record.setdefault("data", {})[key] = value
                else:
                    record[key] = value
    if event.name == RUN_START:
        shift_ns = clock.shift_ns()  # a reader sets the windows' shifts against this one
        if shift_ns:
            record.setdefault("clock_shift_ns", shift_ns)

    if context is None and origin:
        # Events in a row mostly have the very same objects bound, so read those once.
        bound = (*origin, *map(id, origin.values()))
        context = contexts.get(bound)
        if context is None:
            context = event.context
            contexts[bound] = context
    if context:
        record["context"] = context
    return record


def _add_window(record: Record, event: StatEvent) -> None:
    source = event._source
    record["stat"] = event.stat
    record["start_ns"] = event.start_ns
    if event.end_ns != event.time_ns:
        record["end_ns"] = event.end_ns
    record |= _series_keys(event.labels, event.unit, event.kind, source.is_scalar, event.rank)
    if event.slowest_rank is not None:
        record["slowest_rank"] = event.slowest_rank
    if event.merged:
        record["merged"] = True
    data = event._data_if_read()
    if data is None:
        record |= event._columns()
    else:  # a handler may have changed it
        for key, value in data.items():
            stat, _, column = key.rpartition(".")
            if stat == event.stat and column in _COLUMNS:
                record[column] = value
            else:
                record.setdefault("data", {})[key] = value
    _add_samples(record, source.aggregate(), event.kind, event.end_ns - event.start_ns)
    _add_place(record, source.steps, source.clock_shift_ns)


def _has_only_nones(record: Record, line: bytearray) -> bool:
    """Whether each `null` on the line stands for one of the record's own Nones."""
    nones = sum([value is None for value in record.values()])
    return line.count(b"null") == nones


def _made_strict(record: Record) -> Record:
    """Stand-ins for what strict JSON cannot hold, with the true values under `exact`."""
    odd_keys = [key for key in record if not isinstance(key, str) or encodable(key) != key]
    for key in odd_keys:
        record.setdefault("data", {})[key] = record.pop(key)
    strict: Record = {}
    exact = {}
    for key, value in record.items():
        if "stat" in record and key in ("summary", "paths"):  # structs, which hold tuples
            value = json.loads(json.dumps(msgspec.to_builtins(value)))
        strict[key] = simplify(value, nonfinite=lambda _: None)
        true_value = simplify(value, text=str, nonfinite=float)
        if strict[key] != true_value:
            exact[key] = json.dumps(true_value, separators=(",", ":"))
    if exact:
        strict["exact"] = exact
    return strict


def _escaped(piece: bytearray) -> bytes:
    if piece.isascii():
        return bytes(piece)
    return escape_controls(bytes(piece))
