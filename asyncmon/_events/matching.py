"""Which targets hear which names."""

import fnmatch
import re
from collections.abc import Hashable, Iterable
from typing import Generic, Protocol, TypeVar

from asyncmon._runtime.checks import brief, check_name

Match = str | Iterable[str]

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


class Routes(dict[Hashable, tuple[T, ...]], Generic[T]):
    """For one fixed list of targets, a cache of who hears each topic.

    A topic is an event's name or, for a closed window, the pair of that and its stat's name.
    """

    def __init__(self, targets: tuple[T, ...]) -> None:
        self.targets = targets

    def __missing__(self, topic: Hashable) -> tuple[T, ...]:
        names = [check_name(name) for name in (topic if isinstance(topic, Pair) else (topic,))]
        route = tuple(each for each in self.targets if any(map(each.patterns.matches, names)))
        if len(self) >= _MAX_ROUTES:
            self.clear()
        self[topic] = route
        return route


class Pair(tuple[str, str]):
    """A topic with two names. A plain tuple is a caller's mistake."""

    __slots__ = ()
