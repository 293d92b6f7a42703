"""Keeping the table live while logs grow."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live

from asyncmon.cli._errors import CommandError
from asyncmon.cli._report.as_text import as_text
from asyncmon.cli._report.reading import Reader
from asyncmon.cli._terminal import plain

_POLL = 0.25
_DRAWING_SHARE = 0.2  # of the time, at most, so that many series do not starve the reading


def follow(reader: Reader, console: Console) -> None:
    """Return at Ctrl-C. Without a terminal, this only reads."""
    if pipes := [log.path for log in reader.logs if log.is_pipe]:
        raise CommandError(f"--follow needs a file, and {pipes[0]} is none; save it to one")
    with _stop_signals() as stops, Live(console=console, screen=True, auto_refresh=False) as live:
        screen = _Screen(reader, live)
        while not stops:
            for _ in reader.read(growing=True):
                screen.draw()
                if stops:
                    return
            screen.draw()
            time.sleep(_POLL)
        for _ in reader.read(growing=True):  # what came during the last sleep
            if len(stops) > 1:
                return


class _Screen:
    def __init__(self, reader: Reader, live: Live) -> None:
        self._reader, self._live = reader, live
        self._shown: object = None
        self._not_before = 0.0

    def draw(self) -> None:
        reader, console, began = self._reader, self._live.console, time.monotonic()
        state = console.size, [log.position for log in reader.logs]
        if not console.is_terminal or state == self._shown or began < self._not_before:
            return
        names = ", ".join(str(log.path) for log in reader.logs)
        heading = plain(f"Ctrl-C stops following {names}", "dim")
        heading.truncate(console.width)
        self._live.update(
            Group(heading, as_text(reader, console, console.height - 1)), refresh=True
        )
        self._shown = state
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
