"""What a test looks for, and how an event differs from it."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._events.values import capture_strictly
from asyncmon._metrics.series.stat_event import StatEvent
from asyncmon._runtime.checks import brief, check_name

_NEAREST = 3  # misses that are shown
_SHOWN_NAMES = 20
_SIMILAR = 0.6  # difflib's own threshold for a close match
_SAME_NAME = 2.0  # a likeness above any that difflib gives


class _Miss(NamedTuple):
    """An event that is like the expected one."""

    position: int  # among the captured events
    likeness: float  # of its name
    differences: list[str]

    def nearness(self) -> tuple[float, int, int]:
        """A sort key: the likeness of the name counts first, then few differences, then youth."""
        return self.likeness, -len(self.differences), self.position


class Expectation:
    """A glob for the name, and fields that must be equal or, given a callable, satisfy it."""

    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        self._name = check_name(name, "an event's name")
        self._patterns = Patterns(name)
        self._fields = {key: _as_logged(value) for key, value in fields.items()}

    def __str__(self) -> str:
        if not self._fields:
            return repr(self._name)
        return f"{self._name!r} with {_listed(self._fields)}"

    def matches(self, event: Event) -> bool:
        return self._has_name(event) and not self._differences(event)

    def indices_in(self, events: Sequence[Event]) -> list[int]:
        return [index for index, event in enumerate(events) if self.matches(event)]

    def explain_absence(self, events: Sequence[Event]) -> str:
        """The nearest misses among `events`, each with how it differs."""
        if not events:
            return "No event was captured."
        names = sorted({title(event) for event in events})
        misses = self._misses(events, names)
        if not misses:
            return f"No name is like it. Captured: {_listed_names(names)}."
        misses.sort(key=_Miss.nearness, reverse=True)
        lines = [f"Nearest of the {len(events)} captured:"]
        for miss in misses[:_NEAREST]:
            lines.append(f"  [{miss.position}] {describe(events[miss.position])}")
            lines += [f"      {difference}" for difference in miss.differences]
        return "\n".join(lines)

    def _misses(self, events: Sequence[Event], names: list[str]) -> list[_Miss]:
        likeness = {name: self._likeness(name) for name in names}
        misses = []
        for position, event in enumerate(events):
            name = title(event)
            if self._has_name(event):
                misses.append(_Miss(position, _SAME_NAME, self._differences(event)))
            elif likeness[name] >= _SIMILAR:
                differences = [f"its name is {name!r}", *self._differences(event)]
                misses.append(_Miss(position, likeness[name], differences))
        return misses

    def _has_name(self, event: Event) -> bool:
        return self._patterns.matches(event.name) or self._patterns.matches(title(event))

    def _likeness(self, name: str) -> float:
        return difflib.SequenceMatcher(None, self._name.lower(), name.lower()).ratio()

    def _differences(self, event: Event) -> list[str]:
        if not self._fields:
            return []
        found = {**event.context, "step": event.step, **_own_fields(event)}
        labels = {}
        if isinstance(event, StatEvent):
            found.setdefault("stat", event.stat)
            labels = event.labels
        differences = []
        for key, wanted in self._fields.items():
            if key not in found:
                actual = "missing"
            elif _satisfies(found[key], wanted, is_label=key in labels):
                continue
            else:
                actual = brief(found[key])
            differences.append(f"{_key(key)} is {actual}, expected {_shown(wanted)}")
        return differences


def title(event: Event) -> str:
    return event.stat if isinstance(event, StatEvent) else event.name


def describe(event: Event) -> str:
    """The event on one line, in which no value can act on a terminal."""
    fields = dict(_own_fields(event))
    if event.step is not None:
        fields["step"] = event.step
    line = f"{title(event)!r} {_listed(fields)}".rstrip()
    if event.context:
        line += f" (context: {_listed(event.context)})"
    return line


def _own_fields(event: Event) -> dict[str, Any]:
    if isinstance(event, StatEvent):
        return event.labels | event.data
    return event.data


def _as_logged(wanted: Any) -> Any:
    """An enum, a tuple or the like as an event would hold it. A matcher stays as it is."""
    try:
        return capture_strictly({"": wanted})[""]
    except (TypeError, ValueError):
        return wanted


def _satisfies(value: object, wanted: Any, is_label: bool) -> bool:
    if callable(wanted):
        try:
            return bool(wanted(value))
        except TypeError:  # such as None < 5
            return False
    if is_label and isinstance(wanted, int | float):
        wanted = str(wanted)
    return bool(wanted == value) or (wanted != wanted and value != value)  # NaN matches NaN


def _listed(fields: Mapping[str, Any]) -> str:
    return ", ".join(f"{_key(key)}={_shown(value)}" for key, value in fields.items())


def _listed_names(names: list[str]) -> str:
    text = ", ".join(map(repr, names[:_SHOWN_NAMES]))
    if len(names) > _SHOWN_NAMES:
        text += f" and {len(names) - _SHOWN_NAMES} more"
    return text


def _key(key: str) -> str:
    return key if key.isprintable() else repr(key)


def _shown(value: object) -> str:
    if callable(value):
        name = getattr(value, "__name__", brief(value))
        return f"<one that satisfies {name}>"
    return brief(value)
