"""What a series is: its name, labels, unit and kind, and the options declared for its name."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from asyncmon._metrics.series.labels import LabelKey
from asyncmon._runtime.checks import Duration, brief, check_duration, check_name
from asyncmon._summary.aggregation import DEFAULT_AGGREGATIONS, Aggregations, Kind
from asyncmon._text.values import SECONDS

WindowSize = Duration | Literal["step"]
Length = int | Literal["step"]  # nanoseconds
DEFAULT_LENGTH = 10 * 10**9
MergeRule = Literal["sum", "mean", "min", "max"]
Key = tuple[str, LabelKey]


class SeriesInfo(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """An option that is None is undeclared, and means the default."""

    name: str
    labels: LabelKey = ()
    kind: Kind = "samples"
    unit: str | None = None
    declared_aggregations: Aggregations | None = None
    window_size: Length | None = None
    max_samples: int | None = None
    merge: MergeRule | None = None  # how a gauge's values in several processes are joined
    scalar: bool = False  # `record_many` made it, so viewers draw it as one curve

    @property
    def key(self) -> Key:
        return self.name, self.labels

    @property
    def aggregations(self) -> Aggregations:
        declared = self.declared_aggregations
        return DEFAULT_AGGREGATIONS[self.kind] if declared is None else declared

    def declaring(self, wanted: "SeriesInfo") -> "SeriesInfo":
        """With what `wanted` declares too. Raises `ValueError` if the two conflict."""
        check_kinds(self.name, self.kind, wanted.kind)
        info = self
        for field, keyword, show in _OPTIONS:
            ours = getattr(self, field)
            theirs = getattr(wanted, field)
            if theirs is None:
                continue
            if ours is None:
                info = replace(info, **{field: theirs})
            elif show(ours) != show(theirs):
                raise ValueError(
                    f"stat {self.name!r} already has {keyword}={show(ours)}, not {show(theirs)}; "
                    "leave the option out, or use another name"
                )
        if wanted.kind == "timer" and self.kind != "timer":
            if info.unit not in (None, *SECONDS):
                raise ValueError(
                    f"timers record seconds, but {self.name!r} has unit={info.unit!r}; use 's'"
                )
            info = replace(info, kind="timer", unit=info.unit or "s")
        return info


class _Option(NamedTuple):
    """What may be declared once for a name. Values that are shown alike do not conflict."""

    field: str
    keyword: str  # as users give it
    show: Callable[[Any], str]


def _show_aggregations(aggregations: Aggregations) -> str:
    names = sorted(aggregation.name for aggregation in aggregations)
    return f"[{', '.join(names)}]"


def _show_length(length: Length) -> str:
    if length == "step":
        return "'step'"
    return f"{length / 1e9} s"


def _show_unit(unit: str) -> str:
    return "'s'" if unit in SECONDS else repr(unit)


_OPTIONS = (
    _Option("declared_aggregations", "aggregations", _show_aggregations),
    _Option("window_size", "window_size", _show_length),
    _Option("unit", "unit", _show_unit),
    _Option("merge", "merge", repr),
)


def check_kinds(name: str, ours: Kind, wanted: Kind) -> None:
    """Raise `ValueError` unless the two kinds may share a name, as samples and timers may."""
    if ours != wanted and not {ours, wanted} <= {"samples", "timer"}:
        raise ValueError(
            f"{name!r} is already of the kind {ours!r}, and cannot also be of the kind "
            f"{wanted!r}; use another name"
        )


def check_window(window_size: WindowSize) -> Length:
    if not isinstance(window_size, str):
        return check_duration(window_size, "window_size", ", or 'step'")
    if window_size != "step":
        raise ValueError(f"window_size={brief(window_size)} is unknown; use a duration or 'step'")
    return "step"


def check_unit(unit: str | None) -> str | None:
    return None if unit is None else check_name(unit, "unit")


def check_merge(merge: MergeRule) -> MergeRule:
    if merge not in get_args(MergeRule):
        raise ValueError(f"merge must be 'sum', 'mean', 'min' or 'max', not {brief(merge)}")
    return merge
