"""Finding the turns of a loop that run too long.

Only the watched thread measures and judges. The sampler's thread writes `_samples` alone, and marks
them with the start of their turn, so a late sample is never taken for the next turn's.
"""

import inspect
import sys
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from threading import get_ident
from typing import Any

from asyncmon._probes import stacks
from asyncmon._probes.tasks import awaits, coroutine_of
from asyncmon._runtime.callables import name_of
from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.loops import task_name
from asyncmon._text.values import duration
from asyncmon.testing._guards.allowance import is_allowed
from asyncmon.testing._guards.pauses import Pauses
from asyncmon.testing._guards.places import short_place
from asyncmon.testing._guards.sampler import sampler
from asyncmon.testing._guards.turns import (
    Turn,
    add_listener,
    context_in,
    remove_listener,
    runner_of,
)
from asyncmon.testing._guards.usage import own_time, usage_at_end, usage_at_start

_SHOWN = 5  # places
_DEBUGGERS = {"bdb", "pdb", "ipdb", "pudb"}


@dataclass
class _Sightings:
    """For how many nanoseconds one turn was seen in each stack."""

    began: int  # the turn's start
    last: int  # when it was last seen
    seen: Counter[tuple[stacks.Line, ...]] = field(default_factory=Counter)


@dataclass
class _LongTurn:
    """The longest of `count` turns that were too long at one place."""

    held: int  # nanoseconds
    runner: str  # the task or the callback, in words
    stack: stacks.Stack
    is_sampled: bool  # or else the stack is only near the place
    count: int = 1


class BlockWatch:
    """Measures each turn of the loops that run on the calling thread, until `stop`."""

    def __init__(self, limit_ns: int) -> None:
        self._thread_id = get_ident()
        self._limit = limit_ns
        self._long_turns: dict[tuple[str | None, int | None], _LongTurn] = {}  # by file and line
        self._turn: Turn | None = None  # the one that is running
        self._began = 0  # when the latest turn did
        self._samples: _Sightings | None = None
        # Reading the usage costs several turns' worth, so short turns share one reading.
        self._usage_expires = 0
        self._pauses = Pauses()
        sampler.add(self.sample, limit_ns / 2e9)
        add_listener(self)

    def stop(self) -> list[str]:
        """Stop watching, and describe what held the loop, the worst first."""
        self.end_turn()
        remove_listener(self, self._thread_id)
        sampler.remove(self.sample)
        self._pauses.stop()
        if not self._long_turns:
            return []
        worst_first = sorted(self._long_turns.values(), key=attrgetter("held"), reverse=True)
        faults = [self._describe(long_turn) for long_turn in worst_first[:_SHOWN]]
        if len(worst_first) > _SHOWN:
            faults.append(f"It was also blocked at {len(worst_first) - _SHOWN} more places.")
        return faults

    def begin_turn(self, turn: Turn) -> None:
        if self._turn is not None:
            self.end_turn()
        now = real_ns()
        if now >= self._usage_expires:
            self._read_usage(now - self._limit // 10)
            now = real_ns()
        self._began = now
        self._turn = turn

    def end_turn(self) -> None:
        turn = self._turn
        self._turn = None
        if turn is None:
            return
        if self._pauses.open_since is not None:  # by an allowance that awaits
            self._pauses.close()
            self._judge(turn)
        elif real_ns() - self._began > self._limit and not is_allowed(context_in(turn)):
            self._judge(turn)

    def pause(self) -> None:
        if self._turn is not None:
            self._pauses.open()

    def resume(self) -> None:
        if self._pauses.open_since is not None:
            self._pauses.close()
        elif self._turn is not None:  # the pause began in an earlier turn, so start this one anew
            turn = self._turn
            self._turn = None
            self._read_usage(real_ns())
            self.begin_turn(turn)

    def sample(self) -> float:
        """Note where a long turn is, and return the seconds until the next look.

        It runs on the sampler's thread, and disturbs no turn that is shorter than half the limit.
        """
        began = self._began
        now = real_ns()
        if self._turn is None:
            return self._limit / 2e9
        due = began + self._limit // 2
        if now < due:
            return (due - now) / 1e9
        stack = tuple(stacks.snapshot(stacks.thread_frames(self._thread_id)))
        is_same_turn = self._began == began
        if is_same_turn and self._pauses.open_since is None:
            samples = self._samples
            if samples is None or samples.began != began:
                samples = _Sightings(began, now - self._limit // 4)
                self._samples = samples
            samples.seen[stack] += now - samples.last
            samples.last = now
        return self._limit / 4e9

    def _read_usage(self, since: int) -> None:
        self._pauses.forget()
        self._usage = usage_at_start(since)
        self._usage_expires = self._usage.wall + self._limit // 10

    def _judge(self, turn: Turn) -> None:
        """Note a turn that was long by the clock, if its own code is to blame for that."""
        held = self._time_held()
        if held <= self._limit:
            return
        seen = self._stacks_seen()
        if _is_debugging(seen):
            return
        runner = runner_of(turn)
        sampled = _first_with_code(seen)
        stack = sampled or _stack_without_sample(runner)
        self._keep(_LongTurn(held, _name_runner(runner), stack, is_sampled=sampled is not None))

    def _time_held(self) -> int:
        usage = usage_at_end()
        paused_wall, paused_cpu = self._pauses.total(self._usage.wall, usage.wall)
        held = own_time(self._usage, usage, paused_wall, paused_cpu)
        return min(held, usage.wall - self._began)  # the first reading may be older than the turn

    def _stacks_seen(self) -> list[stacks.Stack]:
        """Those in which the sampler saw this turn, the one with the most time first."""
        samples = self._samples
        if samples is None or samples.began != self._began:
            return []
        seen = dict(samples.seen)  # a copy, as a late sample may still come
        return [list(stack) for stack in sorted(seen, key=seen.__getitem__, reverse=True)]

    def _keep(self, long_turn: _LongTurn) -> None:
        """Count it at its place, where only the longest is kept."""
        found = stacks.describe(long_turn.stack)
        place = found["file"], found["line"]
        earlier = self._long_turns.get(place)
        if earlier is not None:
            long_turn = max(earlier, long_turn, key=attrgetter("held"))
            long_turn.count = earlier.count + 1
        self._long_turns[place] = long_turn

    def _describe(self, long_turn: _LongTurn) -> str:
        found = stacks.describe(long_turn.stack)
        text = f"The loop was blocked for {duration(long_turn.held / 1e9)}"
        if found["file"] is not None:
            place = short_place(found["file"], found["line"])
            text += f" at {place}" if long_turn.is_sampled else f" near {place}"
        text += f", by {long_turn.runner} (max_blocking is {self._limit / 1e6:g} ms)."
        if long_turn.count > 1:
            text += f" It was the longest of {long_turn.count} blocks there."
        return f"{text}\n{found['stack']}".rstrip()


def _name_runner(runner: Any) -> str:
    if callable(runner):
        return f"callback {name_of(runner)}"
    return f"task {task_name(runner)!r}"


def _first_with_code(seen: list[stacks.Stack]) -> stacks.Stack | None:
    """The turn's own part of the first stack in which that is not all machinery."""
    for stack in map(stacks.inside_runner, seen):
        if not all(line.is_machinery for line in stack):
            return stack
    return None


def _stack_without_sample(runner: Any) -> stacks.Stack:
    """Where the task waits now or, failing that, where its function or the callback begins."""
    if callable(runner):
        function = inspect.unwrap(getattr(runner, "func", runner))  # it may be a `partial`
        code = getattr(function, "__code__", None)
    else:
        coroutine = coroutine_of(runner)
        if stack := stacks.snapshot(frame for _, frame in awaits(coroutine)):
            return stack
        code = getattr(coroutine, "cr_code", None)
    if not code:
        return []
    return [stacks.Line(code.co_filename, code.co_firstlineno, code.co_name, "")]


def _is_debugging(seen: list[stacks.Stack]) -> bool:
    """Whether a debugger is attached, or was seen in the turn: `continue` detaches pdb."""
    modules = {getattr(sys.gettrace(), "__module__", "")}
    for stack in seen:
        modules.update(line.module for line in stack)
    monitoring = getattr(sys, "monitoring", None)
    return (
        not _DEBUGGERS.isdisjoint(modules)
        or "pydevd" in sys.modules  # PyCharm's and VS Code's
        or (monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID) is not None)
    )
