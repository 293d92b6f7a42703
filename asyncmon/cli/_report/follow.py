"""Keeping the table live while logs grow."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live

from asyncmon.cli._render.run_terminal import as_text
from asyncmon.cli._render.terminal import plain
from asyncmon.runs import RunReader
from asyncmon.runs._report.tables import Plain

_POLL = 0.25
_DRAWING_SHARE = 0.2  # of the time, at most, so that many series do not starve the reading


def follow(
    reader: RunReader, reports: Callable[[], Sequence[Plain]], heading: str, console: Console
) -> None:
    """Return at Ctrl-C. Without a terminal, this only reads."""
    with _stop_signals() as stops, Live(console=console, screen=True, auto_refresh=False) as live:
        screen = _Screen(reports, f"Ctrl-C stops following {heading}", live)
        while not stops:
            for _ in reader.read(growing=True):
                screen.draw(has_news=True)
                if stops:
                    return
            screen.draw(has_news=False)
            time.sleep(_POLL)
        for _ in reader.read(growing=True):  # what came during the last sleep
            if len(stops) > 1:
                return


class _Screen:
    def __init__(self, reports: Callable[[], Sequence[Plain]], heading: str, live: Live) -> None:
        self._reports, self._heading, self._live = reports, heading, live
        self._shown_at: object = None  # the terminal's size, if what it shows is up to date
        self._not_before = 0.0

    def draw(self, has_news: bool) -> None:
        console, began = self._live.console, time.monotonic()
        if has_news:
            self._shown_at = None
        if not console.is_terminal or console.size == self._shown_at or began < self._not_before:
            return
        heading = plain(self._heading, "dim")
        heading.truncate(console.width)
        tables = as_text(self._reports(), console, console.height - 1)
        self._live.update(Group(heading, tables), refresh=True)
        self._shown_at = console.size
        self._not_before = began + max(_POLL, (time.monotonic() - began) / _DRAWING_SHARE)


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Note them, since an exception could leave the report half changed."""
    received: list[int] = []
    usual = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
