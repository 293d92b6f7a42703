"""A stack as it is sampled, quickly, and as it is logged: with the frames that matter."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from types import FrameType, TracebackType
from typing import NamedTuple

import msgspec

from asyncmon._probes import stacks
from asyncmon._probes.sampling import bytecode, operators, source
from asyncmon._probes.sampling.stretches import Path, Place
from asyncmon._probes.sampling.window import CodeLine, End, State
from asyncmon._runtime.frames import is_our_module, module_of

DEEPEST = 400
"""Frames of a stack that are looked at, from the innermost."""
MOST_FRAMES = 64
"""Frames of a stack that are logged."""

_OUTERMOST_KEPT = 12
_MOST_DESCRIBED = 10_000  # generated code has no end
_MOST_KNOWN = 500
_LONGEST_NAME = 200
_IMPORTING = ("importlib._bootstrap", "_frozen_importlib", "_asyncmon_hook")
_IMPORTS = ("_find_and_load", "_gcd_import", "_handle_fromlist", "exec_module")
_COMPILING = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")
_STARTERS = ("runpy", "threading")  # all programs, or all threads, begin with their frames
_POOLS = {
    "anyio._backends._asyncio": "WorkerThread.run",
    "concurrent.futures.thread": "_worker",
    "multiprocessing.pool": "worker",
    "trio._core._thread_cache": "WorkerThread._work",
}

_code_of = attrgetter("f_code")
_offset_of = attrgetter("f_lasti")


class Shape(NamedTuple):
    frames: tuple[CodeLine, ...]
    end: End


class Trace:
    """A stack, outermost first. It holds no frame, and so none of the program's objects."""

    def __init__(self, places: list[Place]) -> None:
        self._places = places
        self.has_driver = any(stacks.names_driver(one.code.co_name, one.module) for one in places)
        """Whether an event loop goes round in it."""
        self.instruction = places[-1].instruction if places else ""
        """The name of the innermost."""
        self._shapes: dict[State, Shape] = {}

    @property
    def can_be_preempted(self) -> bool:
        """Whether Python hands the GIL over at such an instruction, and it is no loop's wait."""
        is_check = bytecode.is_check(self.instruction)
        is_loop = self.has_driver and stacks.is_idle_loop(self._innermost())
        return (is_check or bytecode.is_call(self.instruction)) and not is_loop

    @property
    def depth(self) -> int:
        return len(self._places)

    @property
    def is_pools(self) -> bool:
        return any(_POOLS.get(one.module) == one.code.co_qualname for one in self._places[:5])

    def shape(self, state: State) -> Shape:
        """It may read source files."""
        if state not in self._shapes:
            self._shapes[state] = self._find_shape(state)
        return self._shapes[state]

    def _find_shape(self, state: State) -> Shape:
        places = self._places.copy()
        entered = None
        # Python looks for signals as it enters a function, which has not yet run.
        if state != "awaiting" and self.instruction == "RESUME" and len(places) > 1:
            entered = places.pop().code.co_name
        facts = _since_fork(list(map(_facts_of, places)))
        facts = [fact for fact in facts if not is_our_module(fact.line.module)]
        is_loop = self.has_driver and bool(facts) and stacks.is_idle_loop(facts[-1].line)
        facts, end = _without_tools(facts)
        users = _users_among(facts)
        frames = [fact.described(fact in users) for fact in _without_scaffolding(facts)]
        if is_loop:
            end = "loop"
        elif state == "running" and not end and places and _facts_of(places[-1]) in users:
            innermost = _computing_at(places[-1], entered)
            frames[-1:] = innermost.frames
            end = innermost.end
        return Shape(_shortened(frames), end)

    def _innermost(self) -> stacks.Line:
        code, _, module = self._places[-1]
        return stacks.Line(code.co_filename, 0, code.co_name, module)


class Traces:
    """Gives equal stacks the same `Trace`."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Trace] = {}

    def of(self, frames: Sequence[FrameType]) -> Trace:
        codes = list(map(_code_of, frames))
        offsets = tuple(map(_offset_of, frames))
        key = (*map(id, codes), *offsets)  # hashing a code object goes through all its contents
        trace = self._known.get(key)
        if trace is None:
            trace = Trace(list(map(Place, codes, offsets, map(module_of, frames))))
            self._known[key] = trace
        return trace

    def of_traceback(self, traceback: TracebackType) -> Trace:
        """As the stack was when an error was raised that nobody caught."""
        places = []
        link: TracebackType | None = traceback
        while link is not None:
            places.append(Place(link.tb_frame.f_code, link.tb_lasti, module_of(link.tb_frame)))
            link = link.tb_next
        return Trace(places[-DEEPEST:])

    def forget(self) -> None:
        self._known = {}

    def forget_if_many(self) -> None:
        if len(self._known) > _MOST_KNOWN:
            self.forget()


class _Facts:
    """What is worked out once for each instruction."""

    def __init__(self, place: Place) -> None:
        code, offset, module = place
        number = place.line
        self.line = stacks.Line(code.co_filename, number, code.co_name, module)
        self.function = code.co_qualname[-_LONGEST_NAME:]
        self.is_users = self.line.is_users
        self.is_started = not self.is_users and self.line.is_started
        self.is_machinery = self.line.is_machinery
        self.computing: dict[str | None, Shape] = {}  # for `_computing_at`
        self._source = None
        self.has_source = self.is_users or self.is_started
        if self.has_source:
            self._source = source.source_at(code, offset, number)

    def described(self, is_users: bool) -> CodeLine:
        line = self.line
        noted = self._source if is_users else None
        return CodeLine(line.file, line.module, line.number, self.function, noted)


_facts: dict[tuple[str, str, int, int, int], _Facts] = {}


def _facts_of(place: Place) -> _Facts:
    code, offset, _ = place
    contents = hash((code.co_linetable, code.co_names))  # a file may have been rewritten
    key = code.co_filename, code.co_qualname, code.co_firstlineno, contents, offset
    facts = _facts.get(key)
    if facts is None:
        if len(_facts) >= _MOST_DESCRIBED:
            _facts.clear()
        facts = _Facts(place)
        _facts[key] = facts
    return facts


def _computing_at(place: Place, entered: str | None) -> Shape:
    """The innermost frames, for a sample that has landed in the user's own code."""
    known = _facts_of(place).computing
    if entered not in known:
        known[entered] = _find_computing(place, entered)
    return known[entered]


def _find_computing(place: Place, entered: str | None) -> Shape:
    was_seen_at_work = bytecode.is_operator(place.instruction) and entered is None
    failed_calls = [] if was_seen_at_work else operators.failed_calls_before(place)
    suspects = [] if was_seen_at_work else operators.suspects_before(place, failed_calls)
    suspects = [suspect for suspect in suspects if all(map(_has_source, suspect))]
    chosen: Path = (place,)
    end: End = ""
    if operators.is_instant(place, entered):
        chosen = next(iter(suspects), chosen)
        end = _end_at(chosen) if suspects else ""
        if not suspects and entered is None and place.call:
            end = "earlier"
    *callers, innermost = (_facts_of(one).described(is_users=True) for one in chosen)
    assert innermost.source is not None
    doubts = list(filter(operators.is_operator, suspects))
    doubts += failed_calls
    doubts += [(call,) for call in chosen[:-1] if call.may_be_builtin_method]
    rivals = _lines_in(innermost.file, doubts) - {innermost.number}
    noted = msgspec.structs.replace(innermost.source, rivals=tuple(sorted(rivals)))
    return Shape((*callers, innermost._replace(source=noted)), end)


def _has_source(place: Place) -> bool:
    return _facts_of(place).has_source


def _end_at(suspect: Path) -> End:
    if not operators.is_operator(suspect):
        return ""
    return "in" if suspect[-1].instruction == "CONTAINS_OP" else "operator"


def _lines_in(file: str, paths: Iterable[Path]) -> set[int]:
    """Of each, the innermost that lies in that file."""
    inside = ([one.line for one in path if one.code.co_filename == file] for path in paths)
    return {lines[-1] for lines in inside if lines}


def _since_fork(facts: list[_Facts]) -> list[_Facts]:
    """A worker that was forked still has its parent's frames."""
    for index in reversed(range(len(facts))):
        if facts[index].function == "BaseProcess._bootstrap":
            return facts[index + 1 :]
    return facts


def _users_among(facts: list[_Facts]) -> set[_Facts]:
    return {fact for fact in facts if fact.is_users} or {fact for fact in facts if fact.is_started}


def _without_tools(facts: list[_Facts]) -> tuple[list[_Facts], End]:
    """Cut it where the compiler begins, or an import in which none of the user's code runs."""
    last_of_user = max((index for index, fact in enumerate(facts) if fact.is_users), default=-1)
    for index, fact in enumerate(facts):
        if fact.line.module in _COMPILING:
            return facts[:index], "compile"
        if fact.line.module == "site" and index == 0:  # Python is starting up
            return [], "import"
        if index > last_of_user and _is_import(fact.line):
            return facts[:index], "import"
    return facts, ""


def _is_import(line: stacks.Line) -> bool:
    """`compileall` uses other parts of importlib for its work."""
    is_hook = line.module.startswith("_asyncmon_hook")
    return is_hook or (line.module.startswith(_IMPORTING) and line.function in _IMPORTS)


def _without_scaffolding(facts: list[_Facts]) -> list[_Facts]:
    """Less how a loop, a thread or an import got to the code. How that code waits stays."""
    plain = [index for index, fact in enumerate(facts) if not _is_scaffolding(fact)]
    if not plain:
        return facts
    return [facts[index] for index in plain] + facts[plain[-1] + 1 :]


def _is_scaffolding(fact: _Facts) -> bool:
    module = fact.line.module
    return fact.is_machinery or module in _STARTERS or module.startswith(_IMPORTING)


def _shortened(frames: list[CodeLine]) -> tuple[CodeLine, ...]:
    """Leave out the middle of a deep stack, but never the user's innermost line."""
    if len(frames) <= MOST_FRAMES:
        return tuple(frames)
    kept = {*range(_OUTERMOST_KEPT)}
    users = [index for index, frame in enumerate(frames) if frame.source is not None]
    if users:
        kept.update(range(users[-1], min(users[-1] + 2, len(frames))))
    for index in reversed(range(len(frames))):
        if len(kept) == MOST_FRAMES:
            break
        kept.add(index)
    return tuple(frames[index] for index in sorted(kept))
