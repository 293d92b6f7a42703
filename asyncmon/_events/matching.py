"""Which targets hear which names."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from asyncmon._runtime.checks import brief, check_name

Match = str | Iterable[str]
Topic = str | tuple[str, str]  # an event's name and, for a closed window, its stat's too

SPAN_EVENT = "asyncmon.span"
STEP_EVENT = "asyncmon.step"
DROPPED_EVENT = "asyncmon.dropped"
FAILED_EVENT = "asyncmon.failed"
OPT_IN = frozenset({SPAN_EVENT, STEP_EVENT, DROPPED_EVENT, FAILED_EVENT, "bench.call"})
_MAX_ROUTES = 16_384


class _Default(str):
    __slots__ = ()


UNLESS_OWN = _Default("*")  # unlike a "*" that is passed, it gives way to a handler's own `match`


class Patterns:
    """One or several case-sensitive globs."""

    def __init__(self, match: Match) -> None:
        if isinstance(match, bytes) or not isinstance(match, Iterable):
            raise TypeError(
                f"match must be a glob such as 'train/*', or several, not {brief(match)}"
            )
        globs = [match] if isinstance(match, str) else match
        self.globs = [check_name(glob, "a match pattern") for glob in globs]
        if not self.globs:
            raise ValueError(f"match={brief(match)} matches nothing; use '*' for everything")
        self._regex = re.compile("|".join(map(fnmatch.translate, self.globs)))

    def matches(self, name: str) -> bool:
        return name in self.globs or (name not in OPT_IN and bool(self._regex.match(name)))


class _Listener(Protocol):
    patterns: Patterns


T = TypeVar("T", bound=_Listener)


class Routes(Generic[T]):
    """For one fixed list of targets, a cache of who hears each topic."""

    def __init__(self, targets: tuple[T, ...]) -> None:
        self.targets = targets
        self.known: dict[Topic, tuple[T, ...]] = {}

    def __getitem__(self, topic: Topic) -> tuple[T, ...]:
        if (route := self.known.get(topic)) is not None:
            return route
        names = (topic,) if isinstance(topic, str) else topic
        route = tuple(each for each in self.targets if any(map(each.patterns.matches, names)))
        if len(self.known) >= _MAX_ROUTES:
            self.known.clear()
        self.known[topic] = route
        return route
