"""What a test looks for, and how an event differs from it."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._events.values import capture_strictly
from asyncmon._metrics.series.stat_event import StatEvent
from asyncmon._runtime.checks import brief, check_name

_NEAREST = 3
_SIMILAR = 0.6  # difflib's own threshold for a close match


class Expectation:
    """A glob for the name, and fields that must be equal or, given a callable, satisfy it."""

    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        self._name = check_name(name, "an event's name")
        self._patterns = Patterns(name)
        self._fields = {key: _as_logged(value) for key, value in fields.items()}

    def __str__(self) -> str:
        return f"{self._name!r} with {_listed(self._fields)}" if self._fields else repr(self._name)

    def matches(self, event: Event) -> bool:
        return self._has_name(event) and not self._differences(event)

    def explain_absence(self, events: Sequence[Event]) -> str:
        """The nearest misses among `events`, each with how it differs."""
        if not events:
            return "No event was captured."
        likeness = {name: self._likeness(name) for name in {title(event) for event in events}}
        misses = []
        for index, event in enumerate(events):
            if self._has_name(event):
                misses.append((-2.0, self._differences(event), index))
            elif likeness[title(event)] >= _SIMILAR:
                differences = [f"its name is {title(event)!r}", *self._differences(event)]
                misses.append((-likeness[title(event)], differences, index))
        if not misses:
            names = sorted(likeness)
            more = f" and {len(names) - 20} more" if len(names) > 20 else ""
            return f"No name is like it. Captured: {', '.join(map(repr, names[:20]))}{more}."
        misses.sort(key=lambda miss: (miss[0], len(miss[1]), -miss[2]))
        lines = [f"Nearest of the {len(events)} captured:"]
        for _, differences, index in misses[:_NEAREST]:
            lines.append(f"  [{index}] {describe(events[index])}")
            lines += [f"      {difference}" for difference in differences]
        return "\n".join(lines)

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
            found, labels = {"stat": event.stat, **found}, event.labels
        return [
            f"{_key(key)} is {brief(found[key]) if key in found else 'missing'}, "
            f"expected {_shown(wanted)}"
            for key, wanted in self._fields.items()
            if key not in found or not _satisfies(found[key], wanted, key in labels)
        ]


def title(event: Event) -> str:
    return event.stat if isinstance(event, StatEvent) else event.name


def describe(event: Event) -> str:
    """One line, in which no value can act on a terminal."""
    step = {} if event.step is None else {"step": event.step}
    line = f"{title(event)!r} {_listed(_own_fields(event) | step)}".rstrip()
    return f"{line} (context: {_listed(event.context)})" if event.context else line


def _own_fields(event: Event) -> dict[str, Any]:
    return event.labels | event.data if isinstance(event, StatEvent) else event.data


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


def _key(key: str) -> str:
    return key if key.isprintable() else repr(key)


def _shown(value: object) -> str:
    if callable(value):
        return f"<one that satisfies {getattr(value, '__name__', brief(value))}>"
    return brief(value)
