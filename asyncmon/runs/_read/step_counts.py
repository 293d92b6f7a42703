"""Noticing a trainer's log whose rows count different things as their step.

Some give an evaluation's rows its number of batches, or the epoch. Where those belong cannot be
known, as an evaluation may also be logged late.
"""

from collections.abc import Collection
from typing import NamedTuple

_FEWEST_FALLS = 2


class Fall(NamedTuple):
    before: int
    after: int
    field: str
    """One that only one of the two rows has."""


class StepCounts:
    """Of one log. Its steps are mixed if they often fall far, between rows of different kinds."""

    def __init__(self) -> None:
        self.falls = 0
        self.last_fall: Fall | None = None
        self._step = 0
        self._fields: Collection[str] = ()

    @property
    def are_mixed(self) -> bool:
        return self.falls >= _FEWEST_FALLS

    def add(self, step: int, fields: Collection[str]) -> None:
        if 2 * step < self._step and (odd := set(fields) ^ set(self._fields)):
            self.falls += 1
            self.last_fall = Fall(self._step, step, min(odd))
        self._step = step
        self._fields = fields
