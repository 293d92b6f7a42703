"""A child's copies of its parent's handlers.

The originals get the windows and reports that the child sends. If the copies got them too, a log
that both write would have each twice.
"""

from collections.abc import Iterable
from typing import get_args

from asyncmon._events.delivery.target import Target
from asyncmon._events.matching import Patterns
from asyncmon._events.router import Router, routers
from asyncmon._runtime.lifecycle import at_fork
from asyncmon.remote._frame import ReportName


class _Without(Patterns):
    """A handler's own patterns, less the watchdog's reports and the windows of some stats."""

    def __init__(self, original: Patterns, stats: list[str]) -> None:
        super().__init__(original.globs)
        self.original, self.stats = original, Patterns(stats)

    def matches(self, *names: str) -> bool:
        name, *stat = names
        is_sent = name in get_args(ReportName) or self.stats.matches(*stat)
        return not is_sent and self.original.matches(*names)


def forked_copies(router: Router) -> list[Target]:
    return [each for each in router.routes.targets if each.is_inherited]


def leave_to_originals(router: Router, copies: Iterable[Target], stats: Patterns) -> None:
    """From now on the copies get no reports, and no windows of these stats."""
    for target in copies:
        before = target.patterns
        if not isinstance(before, _Without):
            target.patterns = _Without(before, stats.globs)
        elif not set(stats.globs) <= set(before.stats.globs):
            target.patterns = _Without(before.original, before.stats.globs + stats.globs)
        if target.patterns is not before:
            router.routes.known.clear()


def restore_copies(router: Router) -> None:
    """They get all that they asked for again."""
    for target in router.routes.targets:
        if isinstance(target.patterns, _Without):
            target.patterns = target.patterns.original
            router.routes.known.clear()


def _after_fork() -> None:
    for router in routers:
        restore_copies(router)


at_fork(after_in_child=_after_fork)
