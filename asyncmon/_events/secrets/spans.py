"""Stretches of a text: finding them, and blanking them."""

import functools
import re
from typing import NamedTuple

REDACTED = "[redacted]"


class Span(NamedTuple):
    start: int
    end: int
    may_be_prose: bool = False  # as in "token: expired", so it is masked only where it stands


@functools.cache
def compiled(pattern: str) -> re.Pattern[str]:
    """On first use, so that importing the library does not pay for it."""
    return re.compile(pattern, re.VERBOSE)


def blanked(text: str, spans: list[Span]) -> str:
    """Spans that overlap or touch become one `REDACTED`."""
    pieces: list[str] = []
    done = 0
    for span in sorted(spans):
        if span.start > done or not pieces:
            pieces += [text[done : span.start], REDACTED]
        done = max(done, span.end)
    return "".join(pieces) + text[done:]
