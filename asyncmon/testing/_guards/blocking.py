"""Finding the turns of a loop that run too long.

Only the watched thread measures and judges. The sampler's thread writes `_samples` alone, and marks
them with the start of their turn, so a late sample is never taken for the next turn's.
"""

import contextvars
import inspect
import sys
from collections import Counter
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from asyncmon._probes import stacks
from asyncmon._probes.origins import inside_runner, short_place
from asyncmon._runtime.callables import name_of
from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.loops import task_name
from asyncmon.testing._guards.pauses import Pauses
from asyncmon.testing._guards.sampler import sampler
from asyncmon.testing._guards.turns import (
    Turn,
    add_listener,
    context_in,
    listeners,
    remove_listener,
    runner_of,
)
from asyncmon.testing._guards.usage import own_time, usage_at_end, usage_at_start

_SHOWN = 5  # places
_DEBUGGERS = {"bdb", "pdb", "ipdb", "pudb"}

_allowances: contextvars.ContextVar[tuple["Allowance", ...]] = contextvars.ContextVar("allowances")


@dataclass
class _Samples:
    """For how many nanoseconds one turn was seen in each stack."""

    began: int
    last: int
    seen: Counter[tuple[stacks.Line, ...]] = field(default_factory=Counter)


@dataclass
class _Block:
    """The longest of `count` turns that were too long at one place."""

    held: int
    runner: str
    stack: stacks.Stack
    is_sampled: bool
    count: int = 1


class BlockWatch:
    """Measures each turn of the loops that run on the calling thread, until `stop`."""

    def __init__(self, limit_ns: int) -> None:
        self._thread_id = get_ident()
        self._limit = limit_ns
        self._blocks: dict[tuple[str | None, int | None], _Block] = {}
        self._turn: Turn | None = None
        self._began = 0
        self._samples: _Samples | None = None
        # Reading the usage costs several turns' worth, so short turns share one reading.
        self._usage_expires = 0
        self._pauses = Pauses()
        sampler.add(self, limit_ns / 2e9)
        add_listener(self)

    def stop(self) -> list[str]:
        """Stop watching, and describe what held the loop, the worst first."""
        self.end_turn()
        remove_listener(self, self._thread_id)
        sampler.remove(self)
        self._pauses.stop()
        if not self._blocks:
            return []
        blocks = sorted(self._blocks.values(), key=lambda block: -block.held)
        more = [f"It was also blocked at {len(blocks) - _SHOWN} more places."]
        return [self._describe(each) for each in blocks[:_SHOWN]] + more * (len(blocks) > _SHOWN)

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
        turn, self._turn = self._turn, None
        if turn is None:
            return
        if self._pauses.open_since is not None:  # by an allowance that awaits
            self._pauses.close()
            self._judge(turn)
        elif real_ns() - self._began > self._limit and not _is_allowed(context_in(turn)):
            self._judge(turn)

    def pause(self) -> None:
        """Leave out the time from now until `resume`, or until this turn ends."""
        if self._turn is not None:
            self._pauses.open()

    def resume(self) -> None:
        if self._pauses.open_since is not None:
            self._pauses.close()
        elif (turn := self._turn) is not None:  # the pause began in an earlier turn
            self._turn = None
            self._read_usage(real_ns())
            self.begin_turn(turn)

    def sample(self) -> float:
        """On the sampler's thread. It disturbs no turn that is shorter than half the limit."""
        began, now = self._began, real_ns()
        if self._turn is None:
            return self._limit / 2e9
        if (early := began + self._limit // 2 - now) > 0:
            return early / 1e9
        stack = tuple(stacks.snapshot(stacks.thread_frames(self._thread_id)))
        if self._began == began and self._pauses.open_since is None:
            samples = self._samples
            if samples is None or samples.began != began:
                samples = self._samples = _Samples(began, now - self._limit // 4)
            samples.seen[stack] += now - samples.last
            samples.last = now
        return self._limit / 4e9

    def _read_usage(self, since: int) -> None:
        self._pauses.forget()
        self._usage = usage_at_start(since)
        self._usage_expires = self._usage.wall + self._limit // 10

    def _judge(self, turn: Turn) -> None:
        usage = usage_at_end()
        held = own_time(self._usage, usage, *self._pauses.total(self._usage.wall, usage.wall))
        held = min(held, usage.wall - self._began)
        samples = self._samples
        seen = dict(samples.seen) if samples and samples.began == self._began else {}
        if held <= self._limit or _is_debugging([line for stack in seen for line in stack]):
            return
        by_time = [inside_runner(list(each)) for each in sorted(seen, key=lambda s: -seen[s])]
        stack = next((s for s in by_time if not all(line.is_machinery for line in s)), None)
        runner = runner_of(turn)
        name = f"callback {name_of(runner)}" if callable(runner) else f"task {task_name(runner)!r}"
        block = _Block(held, name, stack or _stack_without_sample(runner), stack is not None)
        found = stacks.describe(block.stack)
        place = found["file"], found["line"]
        if (earlier := self._blocks.get(place)) is not None:
            block = max(earlier, block, key=lambda each: each.held)
            block.count = earlier.count + 1
        self._blocks[place] = block

    def _describe(self, block: _Block) -> str:
        found = stacks.describe(block.stack)
        text = f"The loop was blocked for {block.held / 1e6:,.1f} ms"
        if found["file"] is not None:
            place = short_place(found["file"], found["line"])
            text += f" at {place}" if block.is_sampled else f" near {place}"
        text += f", by {block.runner} (max_blocking is {self._limit / 1e6:g} ms)."
        if block.count > 1:
            text += f" It was the longest of {block.count} blocks there."
        return f"{text}\n{found['stack']}".rstrip()


def _stack_without_sample(runner: Any) -> stacks.Stack:
    """Where the task waits now or, failing that, where its function or the callback begins."""
    if callable(runner):
        code = getattr(inspect.unwrap(getattr(runner, "func", runner)), "__code__", None)
    else:
        coroutine = stacks.coroutine_of(runner)
        if stack := stacks.snapshot(frame for _, frame in stacks.awaits(coroutine)):
            return stack
        code = getattr(coroutine, "cr_code", None)
    return [stacks.Line(code.co_filename, code.co_firstlineno, code.co_name, "")] if code else []


def _is_debugging(seen: stacks.Stack) -> bool:
    """Whether a debugger is attached, or was seen in the turn: `continue` detaches pdb."""
    modules = {line.module for line in seen} | {getattr(sys.gettrace(), "__module__", "")}
    monitoring = getattr(sys, "monitoring", None)
    return (
        not _DEBUGGERS.isdisjoint(modules)
        or "pydevd" in sys.modules  # PyCharm's and VS Code's
        or (monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID) is not None)
    )


def _is_allowed(context: contextvars.Context) -> bool:
    return any(each.is_open for each in context.get(_allowances, ()))


class Allowance:
    """What `allow_blocking()` returns."""

    def __init__(self) -> None:
        self.is_open = False
        self._paused: tuple[BlockWatch, ...] = ()

    def __enter__(self) -> None:
        outer = [each for each in _allowances.get(()) if each.is_open]
        _allowances.set((*outer, self))
        self.is_open = True
        self._paused = () if outer else listeners.get(get_ident(), ())
        for watch in self._paused:
            watch.pause()

    def __exit__(self, *exc_info: object) -> None:
        self.is_open = False
        for watch in self._paused:
            if watch in listeners.get(get_ident(), ()):
                watch.resume()
        self._paused = ()


def allow_blocking() -> Allowance:
    """Let the code in a `with` block hold the event loop, whatever `max_blocking` is.

    The block may await. Until it ends, it covers its own task, and the tasks and callbacks that
    it starts, but no others. Without a guard it does nothing.
    """
    return Allowance()
