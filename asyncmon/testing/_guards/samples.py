"""The stacks in which a long turn was seen, and the one that stands for them all."""

import dis
import inspect
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from asyncmon._probes import stacks
from asyncmon._probes.tasks import awaits, coroutine_of
from asyncmon.testing._guards.allow_list import dotted_name

_MOST = 2 / 3  # of a turn's time
_FIRST_INSTRUCTION = bytes([dis.opmap["RESUME"], 0])  # of every function


class Sample(NamedTuple):
    """A stack, outermost first, and the qualified name of each of its functions."""

    lines: tuple[stacks.Line, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, frames: Iterable[FrameType]) -> "Sample":
        frames = list(frames)
        names = tuple(frame.f_code.co_qualname for frame in frames)
        return cls(tuple(stacks.snapshot(frames)), names)

    @classmethod
    def of_thread(cls, thread_id: int) -> "Sample":
        frames = stacks.thread_frames(thread_id)
        # An operator that holds the GIL lets go of it only as the next function begins.
        if frames and _has_just_begun(frames[-1]):
            frames.pop()
        return cls.of(frames)

    @property
    def has_code(self) -> bool:
        """Whether it is more than the loop's and asyncmon's."""
        return not all(line.is_machinery for line in self.lines)

    def cut(self, start: int, end: int | None = None) -> "Sample":
        return Sample(self.lines[start:end], self.names[start:end])

    def functions(self) -> tuple[str, str]:
        """The whole names of the function to blame, and of the innermost under it, if any."""
        names = {
            line: dotted_name(line.module, name)
            for line, name in zip(self.lines, self.names, strict=True)
        }
        blamed = stacks.line_to_blame(list(self.lines))
        if blamed is None:
            return "", ""
        for line in reversed(self.lines):
            if line == blamed:
                break
            if not (line.is_machinery or line.is_generated):
                return names[blamed], names[line]
        return names[blamed], ""


Seen = Counter[Sample]  # for how many nanoseconds


def _has_just_begun(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] == _FIRST_INSTRUCTION


def turns_own(seen: Seen) -> Seen:
    """The part of each stack that the loop called, where that has any code."""
    own: Seen = Counter()
    for sample, time in seen.items():
        inside = stacks.inside_runner(list(sample.lines))
        part = sample.cut(len(sample.lines) - len(inside))
        if part.has_code:
            own[part] += time
    return own


def typical(seen: Seen, limit_ns: int) -> Sample:
    """Follow the calls that took most of the time, or the whole limit, to where it spreads out.

    A computation is seen at other lines each time. The line that calls them all is the same.
    """
    enough = min(seen.total() * _MOST, limit_ns)
    depth = 0
    while True:
        depth += 1
        callers: Seen = Counter()
        for sample, time in seen.items():
            callers[sample.cut(0, depth)] += time
        heaviest, time = callers.most_common(1)[0]
        if len(heaviest.lines) < depth or (time < enough and heaviest.has_code):
            return heaviest
        seen = Counter({one: seen[one] for one in seen if one.cut(0, depth) == heaviest})


def stand_in(runner: Any) -> Sample:
    """Where the task waits now or, failing that, where its function or the callback begins."""
    module = ""
    if callable(runner):
        function = inspect.unwrap(getattr(runner, "func", runner))  # it may be a `partial`
        code = getattr(function, "__code__", None)
        module = getattr(function, "__module__", None) or ""
    else:
        coroutine = coroutine_of(runner)
        waiting = Sample.of(frame for _, frame in awaits(coroutine))
        if waiting.lines:
            return waiting
        code = getattr(coroutine, "cr_code", None)
    if not code:
        return Sample((), ())
    line = stacks.Line(code.co_filename, code.co_firstlineno, code.co_name, module)
    return Sample((line,), (code.co_qualname,))
