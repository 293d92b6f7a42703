"""The timers inside one request."""

from collections.abc import Callable

from asyncmon._metrics.series.samples import Path, PathTotals
from asyncmon._metrics.timers.flights import give_owner
from asyncmon._metrics.timers.timer import Timer

_MOST_PATHS = 100


class Tree:
    """It owns the timer's block, and puts the request's title into the paths of those inside it.

    `title_now` gives that title, or None if the request is not to be recorded.
    """

    __slots__ = ("_depth", "_outer", "_title", "_title_now", "inside", "self_time")

    def __init__(self, timer: Timer, title_now: Callable[[], str | None]) -> None:
        self.inside: dict[Path, PathTotals] = {}
        """By their paths from the request on."""
        self.self_time = 0.0
        self._title: str | None = None
        self._title_now: Callable[[], str | None] | None = title_now
        self._depth, self._outer = give_owner(timer, self)  # an app may call itself

    def settle(self, title: str | None) -> None:
        """As the request ends. A timer that outlives it must not keep it in memory."""
        self._title = title
        self._title_now = None

    def place(self, path: Path, seconds: float, self_time: float) -> Path:
        around = path[: self._depth]
        inside = path[self._depth :]
        if inside:
            self._add(inside, seconds, self_time)
        else:
            self.self_time = self_time
        title_now = self._title_now
        title = self._title if title_now is None else title_now()
        path = around[:-1] + inside if title is None else (*around, title, *inside)
        return path if self._outer is None else self._outer.place(path, seconds, self_time)

    def _add(self, path: Path, seconds: float, self_time: float) -> None:
        if (totals := self.inside.get(path)) is not None:
            totals.add(1, seconds, self_time)
        elif len(self.inside) < _MOST_PATHS:
            self.inside[path] = PathTotals(path, 1, seconds, self_time)
