"""Which names a handler hears."""

import fnmatch
import re
from collections.abc import Iterable

from asyncmon._events.names import OPT_IN
from asyncmon._runtime.checks import DefaultText, brief, check_name

Match = str | Iterable[str]
Topic = str | tuple[str, str]  # an event's name and, for a closed window, its stat's too

# Unlike a "*" that is passed, it gives way to a handler's own `match`.
UNLESS_OWN = DefaultText("*")

_NOTHING = "(?!)"  # a pattern that never matches


def check_globs(globs: Match, what: str) -> list[str]:
    if isinstance(globs, bytes) or not isinstance(globs, Iterable):
        raise TypeError(f"{what} must be a glob such as 'train/*', or several, not {brief(globs)}")
    given = [globs] if isinstance(globs, str) else globs
    return [check_name(glob, f"a pattern in {what}") for glob in given]


def compile_globs(globs: list[str], flags: int = 0) -> re.Pattern[str]:
    any_glob = "|".join(map(fnmatch.translate, globs))
    return re.compile(any_glob or _NOTHING, flags)


class Patterns:
    """Case-sensitive globs for the names to hear, and for those among them to leave out."""

    def __init__(self, match: Match, exclude: Match = ()) -> None:
        self.globs = check_globs(match, "match")
        if not self.globs:
            raise ValueError(f"match={brief(match)} matches nothing; use '*' for everything")
        self._wanted = compile_globs(self.globs)
        self._unwanted_globs = check_globs(exclude, "exclude")
        self._unwanted = compile_globs(self._unwanted_globs)

    def matches(self, *names: str) -> bool:
        """Whether something that goes by all these names is heard."""
        return any(map(self._wants, names)) and not any(map(self._excludes, names))

    def _wants(self, name: str) -> bool:
        if name in self.globs:
            return True
        return name not in OPT_IN and bool(self._wanted.match(name))

    def _excludes(self, name: str) -> bool:
        return name in self._unwanted_globs or bool(self._unwanted.match(name))
