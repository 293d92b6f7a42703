"""Keeping the report live while logs grow."""

import bisect
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live

from asyncmon._state.format import BEAT
from asyncmon._text.sections import Section
from asyncmon.cli._render.terminal import draw, plain
from asyncmon.runs import RunReader
from asyncmon.runs._report import views
from asyncmon.runs._report.rows import Plain

_POLL = 0.25
_DRAWING_SHARE = 0.2  # of the time, at most, so that many series do not starve the reading


def follow(
    reader: RunReader, reports: Callable[[], Sequence[Plain]], heading: str, console: Console
) -> None:
    """Read and draw until Ctrl-C. Without a terminal, this only reads."""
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
        self._reports = reports
        self._heading = heading
        self._live = live
        self._shown_at: object = None  # the terminal's size, if what it shows is up to date
        self._is_running = False
        self._drawn_at = 0.0
        self._not_before = 0.0  # the time of the next drawing

    def draw(self, has_news: bool) -> None:
        console = self._live.console
        began = time.monotonic()
        if has_news or (self._is_running and began > self._drawn_at + BEAT):  # states are no lines
            self._shown_at = None
        if not console.is_terminal or console.size == self._shown_at or began < self._not_before:
            return
        heading = plain(self._heading, "dim")
        heading.truncate(console.width)
        reports = self._reports()
        self._is_running = any(report["status"] == "running" for report in reports)
        self._drawn_at = began
        tables = _fitted(views.whole(reports), console, console.height - 1)
        self._live.update(Group(heading, tables), refresh=True)
        self._shown_at = console.size
        self._not_before = began + max(_POLL, (time.monotonic() - began) / _DRAWING_SHARE)


def _fitted(sections: Sequence[Section], console: Console, height: int) -> Group:
    """The sections, with the longest tables shortened so that all of them show."""

    def drawn(most_rows: int) -> Group:
        return draw(views.on_a_terminal(sections, most_rows), console)

    def lines_taken(most_rows: int) -> int:
        return len(console.render_lines(drawn(most_rows)))  # only drawing tells, since names wrap

    most_rows = bisect.bisect(range(1, height), height, key=lines_taken)
    return drawn(max(most_rows, 1))


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """List the signals that ask us to stop. An exception could leave the report half changed."""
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
