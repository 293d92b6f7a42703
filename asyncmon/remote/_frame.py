"""The one format in which ranks, pool workers, actors and web workers send their stats.

A frame is `asyncmon`, a version byte, the CRC-32 of the rest, and a MessagePack array of six byte
strings: the header and the table's layout as JSON, then the table's four arrays, little-endian.
The JSON is the standard library's, which unlike msgspec's keeps NaN and lone surrogates.
"""

import functools
import json
import struct
import zlib
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from asyncmon._metrics import buckets
from asyncmon._metrics.labels import LabelKey, label_key
from asyncmon._metrics.series_info import SeriesInfo
from asyncmon._runtime.checks import brief, check_name
from asyncmon.remote._table import COLUMNS, COUNT, DETAIL_COLUMNS, WEIGHT, Layout, Table

VERSION = 1

_MAGIC = b"asyncmon"
_PREFIX = struct.Struct("<8sBI")
_SHORTEST_WINDOW_NS = 10**6
_MAX_CACHED_BYTES = 8 * 2**20  # of layouts; a thousand ranks may each have their own

_Natural = Annotated[int, msgspec.Meta(ge=0)]
_Time = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]  # nanoseconds since the Unix epoch
ReportName = Literal[
    "asyncmon.stall", "asyncmon.stall.end", "asyncmon.loop.blocked", "asyncmon.loop.blocked.end"
]
Lane = tuple[str, ...]  # the globs that `step()` was given
# A step's place in its lane: how often the numbers have started over, the number, and how often
# it has been repeated. So it only ever grows, and it is the same on ranks that step alike.
Position = tuple[int, int, int]


class Report(msgspec.Struct):
    """An event of the sender's watchdog."""

    name: ReportName
    time_ns: _Time
    data: dict[str, Any]
    context: dict[str, Any]


class Step(msgspec.Struct, array_like=True):
    """The call of `step()` that closed a rank's windows."""

    lane: Lane
    position: Position
    time_ns: _Time


class Period(msgspec.Struct, array_like=True, frozen=True):
    """The time window in which a rank's windows closed: the nth of this length, on its clock."""

    length_ns: Annotated[int, msgspec.Meta(ge=_SHORTEST_WINDOW_NS)]
    number: int


class Header(msgspec.Struct, omit_defaults=True):
    """All but the samples. Each kind of sender fills the fields that it needs."""

    source: str = ""  # one sender, which numbers its frames from 1
    sequence: _Natural = 0
    pid: _Natural = 0
    pid_space: str = ""  # equal for processes to which `pid` means the same
    is_last: bool = False
    start_ns: _Time = 0  # since when a frame of totals counts
    gauges: list[tuple[SeriesInfo, float]] = []
    in_flight: list[tuple[SeriesInfo, _Natural]] = []
    reports: list[Report] = []
    lost_reports: _Natural = 0
    step: Step | None = None
    period: Period | None = None


class Frame(NamedTuple):
    header: Header
    table: Table


_sections = msgspec.msgpack.Decoder(
    tuple[bytes, bytes, memoryview, memoryview, memoryview, memoryview]
)
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_layouts: dict[bytes, Layout] = {}
_cached_bytes = 0


def encode(frame: Frame) -> bytes:
    header, table = frame
    body = msgspec.msgpack.encode(
        (
            _to_json(msgspec.to_builtins(header)).encode(),
            _encode_layout(table.layout),
            table.rows.astype("<f8", copy=False).tobytes(),
            table.details.astype("<f8", copy=False).tobytes(),
            table.bucket_indexes.astype("<i4", copy=False).tobytes(),
            table.bucket_weights.astype("<f8", copy=False).tobytes(),
        )
    )
    return _PREFIX.pack(_MAGIC, VERSION, zlib.crc32(body)) + body


def decode(data: bytes | memoryview) -> Frame:
    """Raises `ValueError`, with the reason. Its table is safe to merge; `from_table` checks more.

    The table's arrays are views of `data`.
    """
    if len(data) < _PREFIX.size or data[: len(_MAGIC)] != _MAGIC:
        raise ValueError(f"it begins with {brief(bytes(data[:20]))}, which no frame does")
    (_, version, checksum), body = _PREFIX.unpack_from(data), memoryview(data)[_PREFIX.size :]
    if version != VERSION:
        raise ValueError(f"it has version {version}; run one version of asyncmon in all processes")
    if zlib.crc32(body) != checksum:
        raise ValueError("its checksum is wrong, so it was cut short or changed on its way")
    try:
        header, layout, rows, details, indexes, weights = _sections.decode(body)
        table = Table(
            _layouts.get(layout) or _decode_layout(layout),
            np.frombuffer(rows, "<f8").reshape(-1, COLUMNS),
            np.frombuffer(details, "<f8").reshape(-1, DETAIL_COLUMNS),
            np.frombuffer(indexes, "<i4"),
            np.frombuffer(weights, "<f8"),
        )
        return Frame(_decode_header(header), _checked_table(table))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is malformed: {error}") from None


@functools.lru_cache(maxsize=8)
def _encode_layout(layout: Layout) -> bytes:
    series = [
        {field: value for field, value in asdict(info).items() if value not in (None, False)}
        for info in layout.series
    ]
    return _to_json(msgspec.to_builtins({"series": series, "details": layout.details})).encode()


def _decode_layout(text: bytes) -> Layout:
    global _cached_bytes
    layout = msgspec.convert(json.loads(text), Layout)
    if not all(0 <= row < len(layout.series) and name != () for row, name in layout.details):
        raise ValueError("a timer's error or path belongs to no series")
    if (_cached_bytes := _cached_bytes + len(text)) > _MAX_CACHED_BYTES:
        _layouts.clear()
        _cached_bytes = len(text)
    layout = _layouts[text] = replace(layout, series=tuple(map(_checked_info, layout.series)))
    return layout


def _decode_header(text: bytes) -> Header:
    header = msgspec.convert(json.loads(text.decode()), Header)
    header.gauges = [(_checked_info(info, "gauge"), value) for info, value in header.gauges]
    header.in_flight = [(_checked_info(info, "timer"), count) for info, count in header.in_flight]
    return header


def _checked_info(info: SeriesInfo, kind: str | None = None) -> SeriesInfo:
    check_name(info.name)
    is_short = isinstance(info.window_size, int) and info.window_size < _SHORTEST_WINDOW_NS
    if is_short or kind not in (None, info.kind) or not _is_label_key(info.labels):
        raise ValueError(f"its series {brief(info.name)} is malformed")
    return info


def _is_label_key(labels: LabelKey) -> bool:
    return not labels or labels == label_key(dict(labels))


def _checked_table(table: Table) -> Table:
    rows, indexes, layout = table.rows, table.bucket_indexes, table.layout
    if len(rows) != len(layout.series) or len(table.details) != len(layout.details):
        raise ValueError("its rows do not fit its series")
    whole = rows[:, :WEIGHT].copy()
    if len(rows) and not (whole.min() >= 0 and whole.max() < 2**63):
        raise ValueError("a count is out of range")
    if not np.floor(whole[:, :COUNT]).sum() == len(indexes) == len(table.bucket_weights):
        raise ValueError("its buckets do not fit its rows")
    if (
        len(indexes)
        and not buckets.INDEXES[0] <= indexes.min() <= indexes.max() <= buckets.INDEXES[-1]
    ):
        raise ValueError("a bucket is out of range")
    return table
