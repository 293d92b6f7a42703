"""The one format in which ranks, pool workers, actors and web workers send their stats.

A frame is `asyncmon`, a version byte, the CRC-32 of the rest, and its `_Sections` as a MessagePack
array. The JSON in it is the standard library's, which unlike msgspec's keeps NaN and lone
surrogates. Arrays are little-endian.
"""

import functools
import json
import struct
import zlib
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from asyncmon._events.names import WatchdogEvent
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.labels import LabelKey, label_key
from asyncmon._numpy import np
from asyncmon._runtime.checks import brief, check_name
from asyncmon._summary import buckets
from asyncmon.remote._table import COLUMNS, COUNT, DETAIL_COLUMNS, WEIGHT, Table, TableLayout

VERSION = 1

_MAGIC = b"asyncmon"
_PREFIX = struct.Struct("<8sBI")
_SHORTEST_WINDOW_NS = 10**6
_GREATEST_COUNT = int.from_bytes(struct.pack(">d", 2**62))  # the bits of that float
_MAX_LAYOUT = 256 * 2**20
_MAX_CACHED_BYTES = 8 * 2**20  # of layouts; a thousand ranks may each have their own

_Natural = Annotated[int, msgspec.Meta(ge=0)]
_Time = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]  # nanoseconds since the Unix epoch
Lane = tuple[str, ...]  # the globs that `step()` was given
# A step's place in its lane: how often the numbers have started over, the number, and how often
# it has been repeated. So it only ever grows, and it is the same on ranks that step alike.
Position = tuple[int, int, int]


class Report(msgspec.Struct):
    """An event of the sender's watchdog."""

    name: WatchdogEvent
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


class ChannelPlace(msgspec.Struct, array_like=True):
    """Where an `Outbox`'s frame stands in its channel, from which the receiver finds gaps."""

    channel: _Natural
    number: _Natural  # from 1
    began_ns: _Time  # when the channel's first frame was taken


class Header(msgspec.Struct, omit_defaults=True):
    """All but the samples. Each kind of sender fills the fields that it needs."""

    source: str = ""  # one sender, which numbers its frames from 1
    sequence: _Natural = 0
    pid: _Natural = 0
    pid_space: str = ""  # equal for processes to which `pid` means the same
    is_last: bool = False
    gauges: list[tuple[SeriesInfo, float]] = []
    in_flight: list[tuple[SeriesInfo, _Natural]] = []
    reports: list[Report] = []
    lost_reports: _Natural = 0
    step: Step | None = None
    period: Period | None = None
    place: ChannelPlace | None = None


class Frame(NamedTuple):
    header: Header
    table: Table


class _Sections(msgspec.Struct, array_like=True):
    """Most of a frame is buckets, and most of those hold a few samples, so they are kept short."""

    header: bytes  # JSON
    layout: bytes  # JSON, compressed by zlib
    rows: bytes  # float64
    details: bytes  # float64
    indexes: bytes  # int16 if all fit, or else int32
    small_weights: bytes  # uint8; 0 stands for the next of `other_weights`
    other_weights: bytes  # float64


_decode_sections = msgspec.msgpack.Decoder(_Sections).decode
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_layouts: dict[bytes, TableLayout] = {}  # by their section
_cached_bytes = 0  # of those layouts' JSON


def encode(frame: Frame) -> bytes:
    header, table = frame
    indexes = table.bucket_indexes.astype("<i2")
    if not (indexes == table.bucket_indexes).all():
        indexes = table.bucket_indexes.astype("<i4")
    weights = table.bucket_weights
    small = weights.clip(0, 255).astype(np.uint8)
    small[small != weights] = 0
    sections = _Sections(
        header=_to_json(msgspec.to_builtins(header)).encode(),
        layout=_encode_layout(table.layout),
        rows=table.rows.astype("<f8", copy=False).tobytes(),
        details=table.details.astype("<f8", copy=False).tobytes(),
        indexes=indexes.tobytes(),
        small_weights=small.tobytes(),
        other_weights=weights[small == 0].astype("<f8", copy=False).tobytes(),
    )
    body = msgspec.msgpack.encode(sections)
    return _PREFIX.pack(_MAGIC, VERSION, zlib.crc32(body)) + body


def decode(data: bytes | memoryview) -> Frame:
    """The frame, or else `ValueError` with the reason.

    Its table is sound enough to be merged. `from_table` checks more.
    """
    if len(data) < _PREFIX.size or data[: len(_MAGIC)] != _MAGIC:
        raise ValueError(f"it begins with {brief(bytes(data[:20]))}, which no frame does")
    _, version, checksum = _PREFIX.unpack_from(data)
    body = memoryview(data)[_PREFIX.size :]
    if version != VERSION:
        raise ValueError(f"it has version {version}; run one version of asyncmon in all processes")
    if zlib.crc32(body) != checksum:
        raise ValueError("its checksum is wrong, so it was cut short or changed on its way")
    try:
        sections = _decode_sections(body)
        return Frame(_decode_header(sections.header), _decode_table(sections))
    except (msgspec.DecodeError, RecursionError, zlib.error) as error:
        raise ValueError(f"it is malformed: {error}") from None


@functools.lru_cache(maxsize=8)
def _encode_layout(layout: TableLayout) -> bytes:
    series = []
    for info in layout.series:
        fields = asdict(info).items()
        series.append({name: value for name, value in fields if value not in (None, False)})
    text = _to_json(msgspec.to_builtins({"series": series, "details": layout.details}))
    return zlib.compress(text.encode(), level=1)


def _decode_layout(packed: bytes) -> TableLayout:
    global _cached_bytes
    text = zlib.decompressobj().decompress(packed, _MAX_LAYOUT)
    if len(text) == _MAX_LAYOUT:
        raise ValueError(f"its names and labels take {_MAX_LAYOUT >> 20} MiB or more")
    layout = msgspec.convert(json.loads(text), TableLayout)
    for info in layout.series:
        _check_info(info)
    for row, name in layout.details:
        if not 0 <= row < len(layout.series) or name == ():
            raise ValueError("a timer's error or path belongs to no series")
    _cached_bytes += len(text)
    if _cached_bytes > _MAX_CACHED_BYTES:
        _layouts.clear()
        _cached_bytes = len(text)
    _layouts[packed] = layout
    return layout


def _decode_header(text: bytes) -> Header:
    header = msgspec.convert(json.loads(text.decode()), Header)
    for info, _ in header.gauges:
        _check_info(info, "gauge")
    for info, _ in header.in_flight:
        _check_info(info, "timer")
    return header


def _check_info(info: SeriesInfo, kind: str | None = None) -> None:
    check_name(info.name)
    is_short = isinstance(info.window_size, int) and info.window_size < _SHORTEST_WINDOW_NS
    if is_short or kind not in (None, info.kind) or not _is_label_key(info.labels):
        raise ValueError(f"its series {brief(info.name)} is malformed")


def _is_label_key(labels: LabelKey) -> bool:
    return not labels or labels == label_key(dict(labels))


def _decode_table(sections: _Sections) -> Table:
    layout = _layouts.get(sections.layout) or _decode_layout(sections.layout)
    rows = np.frombuffer(sections.rows, "<f8").reshape(len(layout.series), COLUMNS)
    details = np.frombuffer(sections.details, "<f8").reshape(len(layout.details), DETAIL_COLUMNS)
    small = np.frombuffer(sections.small_weights, np.uint8)
    weights = small.astype(float)
    if sections.other_weights:
        weights[small == 0] = np.frombuffer(sections.other_weights, "<f8")
    is_short = len(sections.indexes) == 2 * len(small)
    indexes = np.frombuffer(sections.indexes, "<i2" if is_short else "<i4")
    if not is_short:
        lowest = int(indexes.min())
        highest = int(indexes.max())
        if lowest not in buckets.INDEXES or highest not in buckets.INDEXES:
            raise ValueError("a bucket is out of range")
    # Read as integers, the floats that are negative or NaN are greater than any count.
    if rows.view("<u8")[:, :WEIGHT].max(initial=0) > _GREATEST_COUNT:
        raise ValueError("a count is out of range")
    sizes = rows[:, :COUNT].astype(int).ravel().tolist()  # as Python's sum cannot overflow
    if not sum(sizes) == len(indexes) == len(weights):
        raise ValueError("its buckets do not fit its rows")
    return Table(layout, rows, details, indexes, weights)
