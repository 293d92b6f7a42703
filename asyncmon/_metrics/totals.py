"""Everything that a bus's stats recorded since some moment, whatever their windows."""

from dataclasses import dataclass
from typing import NamedTuple

from asyncmon._metrics.options import LabelKey, Options
from asyncmon._metrics.samples import Part, pile_up, summarise
from asyncmon._metrics.summary import Summary
from asyncmon._runtime import clock

Key = tuple[str, LabelKey]

MAX_SERIES = 100_000
OVERFLOW_NAME = "asyncmon.overflow"


@dataclass(frozen=True)
class Series:
    """One name and set of labels, from `collect()`. `summary` covers all since `start_ns`."""

    __module__ = "asyncmon"

    name: str
    labels: dict[str, str]
    summary: Summary
    start_ns: int
    unit: str | None = None
    timed: bool = False
    in_flight: int = 0


class Total(NamedTuple):
    options: Options
    start_ns: int
    parts: list[Part]

    def copy(self) -> "Total":
        return Total(self.options, self.start_ns, self.parts.copy())

    def series(self, key: Key, in_flight: int = 0) -> Series:
        summary, options = summarise(self.parts), self.options
        return Series(
            key[0], dict(key[1]), summary, self.start_ns, options.unit, options.timed, in_flight
        )


class Totals(dict[Key, Total]):
    """By series, not by `Stat`, so no total falls when a stat is deleted. Used in the gate."""

    def entry(self, key: Key, options: Options) -> Total:
        if key not in self:
            if len(self) >= MAX_SERIES and key[0] != OVERFLOW_NAME:
                return self.entry((OVERFLOW_NAME, ()), Options())
            self[key] = Total(options, clock.wall_ns(), [])
        return self[key]

    def add(self, key: Key, options: Options, parts: list[Part]) -> None:
        pile_up((self.get(key) or self.entry(key, options)).parts, parts)
