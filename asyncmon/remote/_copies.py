"""A child's copies of its parent's handlers.

The originals get the windows and reports that the child sends. If the copies got them too, a log
that both write would have each twice.
"""

from collections.abc import Callable, Iterable

from asyncmon._core import Core, all_targets, set_patterns
from asyncmon._events.delivery.target import Target
from asyncmon._events.matching import Patterns
from asyncmon._events.names import WATCHDOG_EVENTS
from asyncmon._runtime.lifecycle import Layer, after_fork

on_new_copy: list[Callable[[], None]] = []


class _Without(Patterns):
    """A handler's own patterns, less the watchdog's reports and the windows of some stats."""

    def __init__(self, original: Patterns, stats: list[str]) -> None:
        super().__init__(original.globs)
        self.original = original
        self.stats = Patterns(stats)

    def matches(self, *names: str) -> bool:
        name, *stat = names
        is_sent = name in WATCHDOG_EVENTS or self.stats.matches(*stat)
        return not is_sent and self.original.matches(*names)


def forked_copies(core: Core) -> list[Target]:
    return [target for target in core.targets if target.is_inherited]


def copy_added() -> None:
    """Say that the default bus has a new handler that counts as a copy."""
    for listener in on_new_copy:
        listener()


def leave_to_originals(copies: Iterable[Target], stats: Patterns) -> None:
    """From now on the copies get no reports, and no windows of these stats."""
    for target in copies:
        before = target.patterns
        if not isinstance(before, _Without):
            set_patterns(target, _Without(before, stats.globs))
        elif not set(stats.globs) <= set(before.stats.globs):
            set_patterns(target, _Without(before.original, before.stats.globs + stats.globs))


def restore_copies(targets: Iterable[Target]) -> None:
    """They get all that they asked for again."""
    for target in targets:
        if isinstance(target.patterns, _Without):
            set_patterns(target, target.patterns.original)


def _reset_in_child() -> None:
    restore_copies(all_targets())


after_fork(Layer.FEATURES, _reset_in_child)
