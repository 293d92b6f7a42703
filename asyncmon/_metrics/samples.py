"""Samples between being recorded and being summarised."""

import contextlib
import itertools
import math
import struct
from typing import Any

import numpy as np

from asyncmon._metrics.numbers import pack
from asyncmon._metrics.summary import Summary, wrap
from asyncmon._metrics.summary_data import of_arrays, repeated
from asyncmon._metrics.unread import Unread, read

# A value, a value with its weight, many values summarised, or values still on a device.
Part = float | tuple[float, float] | Summary | Unread

MAX_LOOSE = 256  # parts that wait, outside a stat's buffer, for their first reader


def summarise(parts: list[Any]) -> Summary:
    """It waits for samples that are on a device."""
    if len(parts) == 1 and type(parts[0]) is float:
        return wrap(repeated(parts[0], 1))
    try:
        return wrap(of_arrays(pack(parts)))
    except struct.error:
        return _summarise_mixed(parts)


def _summarise_mixed(parts: list[Any]) -> Summary:
    if Unread in map(type, parts):
        read([part for part in parts if type(part) is Unread])
        parts = [part.result if type(part) is Unread else part for part in parts]
    summaries: list[Summary] = []
    for kind, run in itertools.groupby(parts, type):
        if kind is Summary:
            summaries += run
        elif kind is float:
            summaries.append(summarise(list(run)))
        else:
            summaries.append(wrap(of_arrays(*np.array(list(run)).T)))
    return summaries[0] if len(summaries) == 1 else Summary.merge(summaries)


def count_of(parts: list[Any]) -> int:
    """What `summarise(parts).count` will be. Samples still on a device count as finite."""

    def count(part: Any) -> int:
        if type(part) is Unread and part.result is not None:
            part = part.result
        if type(part) is Summary or type(part) is Unread:
            return part.count
        return math.isfinite(part[0] if type(part) is tuple else part)

    return sum(map(count, parts))


def is_waiting(part: Part) -> bool:
    return type(part) is Unread and part.result is None


def pile_up(pile: list[Part], parts: list[Part]) -> None:
    """Append `parts`, and keep the pile small."""
    pile += parts
    if len(pile) >= MAX_LOOSE or (type(parts[0]) is Summary and len(pile) > 1):
        pile[:] = fold(pile)


def fold(parts: list[Part]) -> list[Part]:
    """Summarise all that can be, without waiting for any device."""
    with contextlib.suppress(struct.error):
        return [wrap(of_arrays(pack(parts)))]
    if Unread not in map(type, parts):
        return [summarise(parts)]
    folded: list[Part] = []
    for waiting, run in itertools.groupby(parts, is_waiting):
        members = list(run)
        folded += members if waiting else [summarise(members)]
    return folded


class Closed:
    """A closed window's samples. Its first reader pays for the summary."""

    __slots__ = ("_content",)

    def __init__(self, content: list[Part] | Summary) -> None:
        self._content = content

    def summary(self) -> Summary:
        content = self._content
        if not isinstance(content, Summary):
            content = self._content = summarise(content)
        return content

    def __reduce__(self) -> tuple[Any, ...]:
        return Closed, (self.summary(),)
