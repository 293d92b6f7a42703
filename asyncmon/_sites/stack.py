"""A stack as it is read back."""

from dataclasses import dataclass
from typing import NamedTuple

from asyncmon._probes.sampling.window import Actor, End, Source, State


class CodeLine(NamedTuple):
    """A frame."""

    file: str
    module: str
    number: int
    qualified_name: str
    source: Source | None  # None unless it is the user's

    @property
    def function(self) -> str:
        """A comprehension goes by the function that it is in."""
        names = self.qualified_name.split(".")
        plain = [name for name in names if name == "<lambda>" or not name.startswith("<")]
        return plain[-1] if plain else "<module>"


@dataclass(frozen=True, eq=False)
class Stack:
    """Where time was spent, and how. A run has one object for all that are equal."""

    state: State
    actor: Actor
    lines: tuple[CodeLine, ...]  # outermost first
    end: End
    is_on_loop: bool
    timer: str | None


Seconds = dict[Stack, float]
