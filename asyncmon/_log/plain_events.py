"""Ordinary events in the form that is cheapest to read, for those who sum up very many."""

from itertools import repeat
from typing import Any

import msgspec

from asyncmon._log.format import LINE_START, OWN_KEYS, VERSION

PlainEvent = tuple[str, int, int | None, dict[str, Any]]
"""An event's name, time, step and data."""

_RARE_KEYS = OWN_KEYS - {"asyncmon", "event", "time_ns", "step", "context"}
_NONE = type(None)

_decode = msgspec.json.Decoder(dict).decode


def plain_events(lines: list[bytes]) -> list[PlainEvent] | None:
    """What `parse_lines` gives, less the contexts. None unless all are sound, ordinary events.

    It takes one key from all the lines at once, which leaves no Python to run for a line.
    """
    if not lines[0].startswith(LINE_START) or b'"stat":' in b"".join(lines):
        return None
    try:
        records = list(map(_decode, lines))
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None

    def take(key: str, *kinds: type, missing: object = None) -> list[Any]:
        column = list(map(dict.pop, records, repeat(key), repeat(missing)))
        if not set(map(type, column)).issubset(kinds):
            raise TypeError(key)
        return column

    try:
        versions = take("asyncmon", int)
        names = take("event", str)
        times = take("time_ns", int)
        steps = take("step", int, _NONE)
        take("context", dict, missing={})
    except TypeError:
        return None
    if set(versions) != {VERSION} or not _RARE_KEYS.isdisjoint(set().union(*records)):
        return None
    return list(zip(names, times, steps, records, strict=True))
