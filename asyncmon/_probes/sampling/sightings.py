"""What a look can tell of one thread, given how long it had to wait for the GIL."""

import sys
from typing import NamedTuple

from asyncmon._probes.sampling import kernel
from asyncmon._probes.sampling.traces import Trace

BUSY = 0.05
"""Of the time since the last look. A thread that ran for less is taken to be blocked."""

_PROMPT_NS = 500_000  # a look that is later than this has waited for the GIL, or for a core


class Look(NamedTuple):
    """In nanoseconds."""

    passed: int  # since the last
    late: int
    weight: int  # the time that it stands for

    @property
    def is_prompt(self) -> bool:
        return self.late < _PROMPT_NS

    @property
    def overtime(self) -> float:
        """Its wait beyond that after which Python takes the GIL away from its holder."""
        return self.late - sys.getswitchinterval() * 1e9

    @property
    def was_forced(self) -> bool:
        return self.overtime >= 0


class Sighting(NamedTuple):
    is_running: bool
    held_us_up: bool
    """It had the GIL that the look waited for, so it may be past the code that took the time."""
    is_fair: bool
    """It was stopped at a moment which it did not choose."""


def sighting_of(native_id: int | None, trace: Trace, ran_ns: int, look: Look) -> Sighting:
    """Of a thread that has run for so long since the last look."""
    is_busy = ran_ns > BUSY * look.passed or (look.was_forced and ran_ns > _PROMPT_NS)
    if not is_busy:
        return Sighting(is_running=False, held_us_up=False, is_fair=False)
    held_us_up = not look.is_prompt and ran_ns > look.late / 2
    # A look is later than this if the thread has let go of the GIL and taken it back.
    is_fair = held_us_up and 0 <= look.overtime < _PROMPT_NS
    return Sighting(is_fair or _is_running(native_id, trace, look), held_us_up, is_fair)


def _is_running(native_id: int | None, trace: Trace, look: Look) -> bool:
    is_blocked = kernel.is_blocked(native_id)
    if is_blocked is None:  # then only a look that had to take the GIL by force tells
        return look.was_forced and trace.can_be_preempted
    return not is_blocked
