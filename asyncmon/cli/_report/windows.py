"""Closed windows, as the lines of log format 1 hold them.

Making a `StatEvent` and a `Summary` of each would take several times as long as all the rest of
a report. So a well-formed line is decoded straight into these records, and a `Pile` of them
becomes one `Summary`. Any other line goes to the log's own reader, which has the last word on it.
"""

import math
from typing import Annotated, Literal

import msgspec

from asyncmon import StatEvent
from asyncmon._metrics.buckets import INDEXES

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_Index = Annotated[int, msgspec.Meta(ge=INDEXES.start, lt=INDEXES.stop)]
_Weight = Annotated[float, msgspec.Meta(ge=0)]


class _Side(msgspec.Struct, gc=False):
    indexes: tuple[_Index, ...]
    weights: tuple[_Weight, ...]


class Stored(msgspec.Struct, gc=False):
    """What `Summary.to_dict` gives."""

    version: Literal[1]
    count: _Count
    nonfinite: _Count = 0
    sum: float | None = None
    min: float = math.nan
    max: float = math.nan
    last: float = math.nan
    m2: float = 0.0
    weight: _Weight | None = None
    zero: _Weight = 0.0
    negative: _Side | None = None
    positive: _Side | None = None

    def __post_init__(self) -> None:
        if self.weight is None:
            self.weight = self.count
        held = self.zero
        for side in (self.negative, self.positive):
            if side:
                held += sum(side.weights) if len(side.indexes) == len(side.weights) else math.nan
        in_range = self.sum is not None and self.min <= self.max and not self.m2 < 0
        if self.count and not (in_range and math.isclose(held, self.weight, rel_tol=1e-7)):
            raise ValueError("its summary does not add up")


class Window(msgspec.Struct, gc=False):
    asyncmon: Literal[1]
    event: str
    time_ns: int
    stat: str
    start_ns: int
    step: int | None = None
    labels: dict[str, str] | None = None
    unit: str | None = None
    rank: int | None = None
    merged: bool = False
    slowest_rank: int | None = None
    sample: float | None = None
    summary: Stored | None = None
    exact: None = None  # a line that has this key needs the log's own reader

    def __post_init__(self) -> None:
        if (self.sample is None) == (self.summary is None):
            raise ValueError("it needs either a sample or a summary")


decode_window = msgspec.json.Decoder(Window).decode


def window_of(event: StatEvent) -> Window:
    """Raises `ValueError` if one of its attributes has the wrong type."""
    names = ("time_ns", "stat", "start_ns", "step", "labels", "unit", "rank", "slowest_rank")
    record = {name: getattr(event, name) for name in (*names, "merged")}
    record |= {"asyncmon": 1, "event": event.name, "summary": event.summary.to_dict()}
    try:
        return msgspec.convert(record, Window)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is a damaged window: {error}") from None
