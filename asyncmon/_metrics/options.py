"""What the series of one name share, and the checks on it."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from asyncmon._metrics.aggregation import FOR_RECORDS, FOR_TIMERS, SECONDS, Aggregations
from asyncmon._runtime.checks import Duration, brief, check_duration, check_name

WindowSize = Duration | Literal["step"]
Length = int | Literal["step"]  # nanoseconds
Labels = Mapping[str, object]
LabelKey = tuple[tuple[str, str], ...]

MAX_LABELS = 64


@dataclass
class Options:
    """None is undeclared, and means the default."""

    aggregations: Aggregations | None = None
    window_size: Length | None = None
    unit: str | None = None
    max_samples: int | None = None
    timed: bool = False

    def reported(self) -> Aggregations:
        if self.aggregations is not None:
            return self.aggregations
        return FOR_TIMERS if self.timed else FOR_RECORDS

    def mark_timed(self, name: str) -> None:
        if self.unit not in (None, *SECONDS):
            raise ValueError(f"timers record seconds, but {name!r} has unit={self.unit!r}; use 's'")
        self.timed, self.unit = True, self.unit or "s"

    def declare(self, name: str, wanted: "Options") -> None:
        """Take over what `wanted` declares: all of it or, on a conflict, nothing."""
        fields = [each for each in _SHOWN if getattr(wanted, each) is not None]
        for field in fields:
            ours, theirs = getattr(self, field), getattr(wanted, field)
            if ours is not None and (was := _SHOWN[field](ours)) != (new := _SHOWN[field](theirs)):
                raise ValueError(
                    f"stat {name!r} already has {field}={was}, not {new}; "
                    "leave the option out, or use another name"
                )
        for field in fields:
            if getattr(self, field) is None:
                setattr(self, field, getattr(wanted, field))


_SHOWN: dict[str, Callable[[Any], str]] = {
    "aggregations": lambda chosen: f"[{', '.join(sorted(each.name for each in chosen))}]",
    "window_size": lambda length: "'step'" if length == "step" else f"{length / 1e9} s",
    "unit": lambda unit: repr("s" if unit in SECONDS else unit),
}


def check_window(window_size: WindowSize) -> Length:
    if not isinstance(window_size, str):
        return check_duration(window_size, "window_size", ", or 'step'")
    if window_size != "step":
        raise ValueError(f"window_size={brief(window_size)} is unknown; use a duration or 'step'")
    return "step"


def check_unit(unit: str | None) -> str | None:
    return None if unit is None else check_name(unit, "unit")


def label_key(labels: Labels | None) -> LabelKey:
    """Labels in a form that is the same for the same series. Values become text."""
    if labels is None:
        return ()
    if type(labels) is not dict and not isinstance(labels, Mapping):
        raise TypeError(
            f"labels must be a mapping such as {{'split': 'eval'}}, not {brief(labels)}"
        )
    if len(labels) > MAX_LABELS:
        raise ValueError(f"{len(labels)} labels are too many; use {MAX_LABELS} or fewer")
    return tuple(
        sorted([(check_name(key, "a label's name"), _text(labels[key])) for key in labels])
    )


def _text(value: object) -> str:
    return check_name(str(value.value if isinstance(value, enum.Enum) else value), "a label")
