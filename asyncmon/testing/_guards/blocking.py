"""Finding the turns that hold a loop too long, on any thread, and the line to blame for each."""

import sys
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter
from threading import get_ident
from typing import Any

from asyncmon._probes import stacks
from asyncmon._runtime import native
from asyncmon._runtime.callables import name_of
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.loops import task_name
from asyncmon._runtime.threads import thread_name
from asyncmon._text.values import duration
from asyncmon.testing._guards.allow_list import AllowList
from asyncmon.testing._guards.excuses import excuses, paused
from asyncmon.testing._guards.faults import BLOCK, Fault
from asyncmon.testing._guards.pauses import Collections
from asyncmon.testing._guards.places import short_place
from asyncmon.testing._guards.sampler import sampler
from asyncmon.testing._guards.samples import Sample, Seen, stand_in, turns_own, typical
from asyncmon.testing._guards.timing import LongTurn, TurnTimer
from asyncmon.testing._guards.turns import add_watch, remove_watch, runner_of

_DEBUGGERS = {"bdb", "pdb", "ipdb", "pudb"}
_PATIENCE = 1.0  # seconds, for the turns that run on other threads when the watch stops


@dataclass
class _Block:
    """The longest of `count` turns that were too long at one line."""

    held: int  # nanoseconds
    runner: str  # the task or the callback, and perhaps its thread, in words
    sample: Sample
    is_sampled: bool  # or else the stack is only near the place
    has_ended: bool
    count: int = 1


class BlockWatch:
    """Times each turn of every loop, until `stop`."""

    def __init__(self, limit_ns: int, allow_list: AllowList | None = None) -> None:
        self.was_excused = False  # whether the allow list let a long turn pass
        self.longest_unplaced = 0  # nanoseconds, of a turn that may have been in listed code
        self._thread_id = get_ident()
        self._limit = limit_ns
        self._allow_list = allow_list
        self._timers: dict[int, TurnTimer] = {}  # by thread
        self._ended_thread_was_timed = False
        self._blocks: dict[tuple[str | None, int | None], _Block] = {}  # by file and line
        self._blocks_lock = native.RLock()
        self._collections = Collections()
        sampler.add(self.sample, limit_ns / 2e9)
        excuses.acquire()
        add_watch(self)

    @property
    def has_timed(self) -> bool:
        """Whether any loop has turned."""
        timers = list(self._timers.values())
        return self._ended_thread_was_timed or any(timer.has_timed for timer in timers)

    def new_listener(self) -> TurnTimer:
        earlier = self._timers.get(get_ident())  # of a thread that has ended, and had this id
        if earlier is not None and earlier.has_timed:
            self._ended_thread_was_timed = True
        timer = TurnTimer(self._limit, self._thread_id, self._collections, self._note)
        self._timers[get_ident()] = timer
        return timer

    def stop(self) -> list[Fault]:
        """Stop watching, and tell what held a loop, the worst first."""
        try:
            self._finish_turns()
        finally:
            remove_watch(self)
            excuses.release()
            sampler.remove(self.sample)
            self._collections.stop()
        blocks = list(self._blocks.values())
        blocks.sort(key=attrgetter("held"), reverse=True)
        return [self._as_fault(block) for block in blocks]

    def sample(self) -> float:
        waits = [timer.sample() for timer in list(self._timers.values())]
        return min(waits, default=self._limit / 2e9)

    def _finish_turns(self) -> None:
        deadline = Deadline(_PATIENCE)
        with paused():  # an outer guard may be timing this turn
            for timer in list(self._timers.values()):
                timer.finish(deadline)

    def _note(self, long_turn: LongTurn) -> None:
        """It runs inside the user's loop, so it must not raise."""
        try:
            self._place(long_turn)
        except Exception:  # the callback may be any object, and the test may have mocked anything
            if self._allow_list is not None:
                self._note_unplaced(long_turn)
                return
            nowhere = Sample((), ())
            self._keep(_Block(long_turn.held, "unknown code", nowhere, False, long_turn.has_ended))

    def _place(self, long_turn: LongTurn) -> None:
        if _is_debugging(list(long_turn.seen)):
            return
        held = long_turn.held
        blamed = turns_own(long_turn.seen)
        if self._allow_list is not None:
            listed = Counter({one: time for one, time in blamed.items() if self._is_listed(one)})
            if held - self._share(listed, long_turn) <= self._limit:
                self.was_excused = True
                return
            blamed = turns_own(long_turn.seen_on_time) - listed
            held = self._share(blamed, long_turn)
            if held <= self._limit:
                self._note_unplaced(long_turn)
                return
        runner = runner_of(long_turn.work)
        name = _name_runner(runner)
        if long_turn.thread_id != self._thread_id:
            name += f" on thread {thread_name(long_turn.thread_id) or long_turn.thread_id!r}"
        sample = typical(blamed, self._limit) if blamed else stand_in(runner)
        self._keep(_Block(held, name, sample, bool(blamed), long_turn.has_ended))

    def _share(self, part: Seen, long_turn: LongTurn) -> int:
        """How many of a turn's nanoseconds these stacks stand for."""
        # Looks that all come on time still miss up to a quarter of the limit at each end.
        whole = max(long_turn.seen.total(), long_turn.length - self._limit // 2)
        return long_turn.held * part.total() // whole

    def _note_unplaced(self, long_turn: LongTurn) -> None:
        with self._blocks_lock:
            self.longest_unplaced = max(self.longest_unplaced, long_turn.held)

    def _is_listed(self, sample: Sample) -> bool:
        if self._allow_list is None:
            return False
        modules = [line.module for line in sample.lines]
        return any(map(self._allow_list.allows, modules, sample.names))

    def _keep(self, block: _Block) -> None:
        """Count it at its line, where only the longest is kept."""
        line = stacks.line_to_blame(list(block.sample.lines))
        place = (line.file, line.number) if line else (None, None)
        with self._blocks_lock:
            earlier = self._blocks.get(place)
            if earlier is not None:
                block = max(earlier, block, key=attrgetter("held"))
                block.count = earlier.count + 1
            self._blocks[place] = block

    def _as_fault(self, block: _Block) -> Fault:
        found = stacks.describe(list(block.sample.lines))
        seconds = block.held / 1e9
        text = f"The loop was blocked for {duration(seconds)}"
        if found["file"] is not None:
            place = short_place(found["file"], found["line"])
            text += f" at {place}" if block.is_sampled else f" near {place}"
        text += f", by {block.runner} (max_blocking is {self._limit / 1e6:g} ms)."
        if not block.has_ended:
            text += " It is still blocked."
        if block.count > 1:
            text += f" It was the longest of {block.count} blocks there."
        text = f"{text}\n{found['stack']}".rstrip()
        function, callee = block.sample.functions() if block.is_sampled else ("", "")
        return Fault(BLOCK, found["file"], found["line"], text, seconds, function, callee)


def _name_runner(runner: Any) -> str:
    if callable(runner):
        return f"callback {name_of(runner)}"
    return f"task {task_name(runner)!r}"


def _is_debugging(seen: list[Sample]) -> bool:
    """Whether a debugger is attached, or was seen in the turn: `continue` detaches pdb."""
    modules = {getattr(sys.gettrace(), "__module__", "")}
    for sample in seen:
        modules.update(line.module for line in sample.lines)
    monitoring = getattr(sys, "monitoring", None)
    return (
        not _DEBUGGERS.isdisjoint(modules)
        or "pydevd" in sys.modules  # PyCharm's and VS Code's
        or (monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID) is not None)
    )
