"""The lengths of an LLM's prompts and answers, summed over calls."""

import operator
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from typing import Self

from asyncmon.bench._callers.replies import TokenCounts

_INPUT_TOLERANCE = 0.02  # A word's tokens depend a little on its neighbours.


@dataclass
class Tally:
    """Tokens, and the calls that they are from."""

    calls: int = 0
    tokens: int = 0

    def add(self, tokens: int | None) -> None:
        if tokens is not None:
            self.calls += 1
            self.tokens += tokens

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.calls + other.calls, self.tokens + other.tokens)

    @property
    def mean(self) -> float:
        return self.tokens / (self.calls or 1)


@dataclass
class Misfits:
    """The calls whose length was not the one that was asked for."""

    calls: int = 0
    asked: int = 0
    got: int = 0
    unchecked: int = 0
    """Other calls, for which the server gave no count."""

    def add(self, asked: int, got: int | None, tolerance: float) -> None:
        if not asked:
            return
        if got is None:
            self.unchecked += 1
        elif abs(got - asked) > tolerance:
            self.calls += 1
            self.asked += asked
            self.got += got

    def __add__(self, other: "Misfits") -> "Misfits":
        return Misfits(*map(operator.add, astuple(self), astuple(other)))


@dataclass
class LengthTotals:
    input: Tally = field(default_factory=Tally)
    cached: Tally = field(default_factory=Tally)
    cached_unasked: Tally = field(default_factory=Tally)
    input_misfits: Misfits = field(default_factory=Misfits)
    output_misfits: Misfits = field(default_factory=Misfits)

    @classmethod
    def of(cls, calls: Iterable[TokenCounts]) -> Self:
        totals = cls()
        for call in calls:
            totals.input.add(call.input)
            totals.cached.add(call.cached)
            if not call.may_be_cached:
                totals.cached_unasked.add(call.cached)
            tolerance = max(_INPUT_TOLERANCE * call.asked_input, 1)
            totals.input_misfits.add(call.asked_input, call.input, tolerance)
            totals.output_misfits.add(call.asked_output, call.output, 0)
        return totals

    def __add__(self, other: "LengthTotals") -> "LengthTotals":
        return LengthTotals(*map(operator.add, vars(self).values(), vars(other).values()))
