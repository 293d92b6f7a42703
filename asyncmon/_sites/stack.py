"""A stack as it is read back."""

from dataclasses import dataclass

from asyncmon._probes.sampling.window import Actor, CodeLine, End, State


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
