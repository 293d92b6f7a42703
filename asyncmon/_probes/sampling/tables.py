"""A window's time as the tables of its event, whose size has a cap."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from asyncmon._probes.sampling.accounts import Spent
from asyncmon._probes.sampling.window import Actor, CodeLine, End, Frame, Sample, StackWindow, State

MOST_WHOLE = 200
"""Stacks of a window that are logged whole. The next keep only the user's line and its callee."""
MOST_SHORT = 200
"""Of those. The rest keep their time, and no frame."""
MOST_DIFFERENT_FRAMES = 600
"""Different frames in the whole stacks of a window."""

_SHORTEST_NS = 100_000


class Kind(NamedTuple):
    """All of a sample but its time."""

    state: State
    actor: Actor
    frames: tuple[CodeLine, ...]
    end: End
    is_on_loop: bool
    timer: str | None


def times_of(spent: Iterable[Spent]) -> Counter[Kind]:
    """In nanoseconds. They hold no code."""
    times: Counter[Kind] = Counter()
    for state, actor, (trace, timer, end), nanoseconds in spent:
        shape = trace.shape(state)
        kind = Kind(state, actor, shape.frames, shape.end or end, trace.has_driver, timer)
        times[kind] += round(nanoseconds)
    return times


def window_of(times: Counter[Kind], seconds: float) -> StackWindow:
    files: dict[tuple[str, str], int] = {}
    indexes: dict[CodeLine, int] = {}
    samples = []
    for kind, nanoseconds in _capped(times).items():
        if nanoseconds < _SHORTEST_NS:
            continue
        stack = [indexes.setdefault(frame, len(indexes)) for frame in kind.frames]
        time = round(nanoseconds / 1e9, 4)
        samples.append(
            Sample(kind.state, kind.actor, time, stack, kind.end, kind.is_on_loop, kind.timer)
        )
    frames = []
    for frame in indexes:
        file = files.setdefault((frame.file, frame.module), len(files))
        frames.append(Frame(file, frame.number, frame.qualified_name, frame.source))
    return StackWindow(round(seconds, 4), list(files), frames, samples)


def _capped(times: Counter[Kind]) -> Counter[Kind]:
    kept: Counter[Kind] = Counter()
    short: Counter[Kind] = Counter()
    frames: set[CodeLine] = set()
    for kind, nanoseconds in times.most_common():
        if len(kept) < MOST_WHOLE and len(frames) < MOST_DIFFERENT_FRAMES:
            frames.update(kind.frames)
            kept[kind] = nanoseconds
        else:
            short[kind._replace(frames=_users_line_and_callee(kind.frames))] += nanoseconds
    for rank, (kind, nanoseconds) in enumerate(short.most_common()):
        if rank >= MOST_SHORT:
            kind = kind._replace(frames=(), timer=None)
        kept[kind] += nanoseconds
    return kept


def _users_line_and_callee(frames: tuple[CodeLine, ...]) -> tuple[CodeLine, ...]:
    for index in reversed(range(len(frames))):
        if frames[index].source is not None:
            return frames[index : index + 2]
    return frames[-1:]
