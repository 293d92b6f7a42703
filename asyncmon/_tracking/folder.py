"""Who has been in a run's folder: the processes that have a log there, or have claimed an attempt.

A claim is a numbered file that only one process can create. It is made before the log, so of two
processes that start together, the second decides again with the first in view.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from asyncmon._events.event import Event
from asyncmon._events.names import RUN_END, RUN_START
from asyncmon._log.format import EXEC_FAILED, typed
from asyncmon._log.lines import LogLines
from asyncmon._log.parts import Listing, written_at
from asyncmon._log.reader import parse_event, parse_lines
from asyncmon._log.windows import WindowLine
from asyncmon._runtime import identity, native
from asyncmon._runtime.clock import Deadline

_CLAIM = re.compile(r"\.claim-(\d+)")
_PATIENCE = 2.0  # seconds for a claim that has been created to be written too
_POLL = 0.01
_RECENT = 15.0  # seconds; a live process logs its resources every 5
_TAIL = 2**16  # bytes, in which to look for the end event


class Attempt(NamedTuple):
    run_id: str
    number: int

    def __str__(self) -> str:
        """As ranks pass it through their store."""
        return f"{self.number} {self.run_id}"


@dataclass(frozen=True)
class Peer:
    """A process, as its start event or its claim describes it."""

    file: Path
    fields: dict[str, Any]
    started: float
    """In seconds since the Unix epoch."""

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.fields["run_id"], typed(self.fields, "attempt", int) or 1)

    @property
    def pid(self) -> int:
        return typed(self.fields, "pid", int) or 0

    def has(self, **fields: object) -> bool:
        return all(self.fields.get(name) == value for name, value in fields.items())

    def is_here(self) -> bool:
        return self.has(host=identity.host())

    def is_this_process(self) -> bool:
        return self.is_here() and self.pid == os.getpid()

    def is_running_here(self) -> bool:
        is_alive = self.is_here() and identity.LocalProcess(self.pid, self.started).is_alive()
        return is_alive and not self.has_ended()

    def seems_running_elsewhere(self) -> bool:
        is_recent = self.has_written_since(time.time() - _RECENT)
        return not self.is_here() and is_recent and not self.has_ended()

    def has_written_since(self, moment: float) -> bool:
        return (written_at(self.file) or 0) > moment

    def steppers_since(self, moment: float) -> list["Peer"]:
        """The processes that have logged a step in its file since then, which some use in turn."""
        if not self.has_written_since(moment):
            return []
        steppers = {}
        writer = self
        for record in _records(self.file):
            if isinstance(record, Event) and record.name == RUN_START:
                writer = Peer(self.file, record.data, record.time_ns / 1e9)
            elif record.step is not None and record.time_ns > moment * 1e9:
                steppers[writer.started] = writer
        return list(steppers.values())

    def has_ended(self) -> bool:
        try:
            with self.file.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - _TAIL, 0))
                lines = file.read().splitlines()
        except FileNotFoundError:  # it is gone, or is just being rotated
            return written_at(self.file) is None
        except OSError:
            return True
        for line in reversed(lines):
            if RUN_END.encode() not in line and EXEC_FAILED.encode() not in line:
                continue
            with contextlib.suppress(ValueError):
                if event := parse_event(line):
                    return event.name == RUN_END
        return False


class Visit:
    """The folder at one moment."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        claims = _claims(folder)  # first, so that no claim is missed whose log is missed too
        self._next_claim = max(claims, default=0) + 1
        peers = list(peers_in(folder))
        logged = {peer.attempt for peer in peers}
        for claim in claims.values():
            claimant = _claimant(claim)
            if claimant is not None and claimant.attempt not in logged:
                peers.append(claimant)
        runs: dict[str, list[Peer]] = {}
        for peer in sorted(peers, key=lambda peer: -peer.started):
            runs.setdefault(peer.attempt.run_id, []).append(peer)
        self.last_attempts = [_last_attempt(run) for run in runs.values()]
        """For each run, the peers of its last attempt. The newest run and peer come first."""

    def claim(self, fields: dict[str, Any]) -> Path | None:
        """Make a claim, and return its file. None if another process has since this visit."""
        path = self._folder / f".claim-{self._next_claim}"
        try:
            with path.open("x") as file:
                file.write(json.dumps(fields))
        except FileExistsError:
            return None
        return path


def peers_in(folder: Path) -> Iterator[Peer]:
    """The processes that have a log in it."""
    listing = Listing(folder)
    for log in listing.logs():
        event = _first_event(log, listing)
        if event and event.name == RUN_START and typed(event.data, "run_id", str):
            yield Peer(log, event.data, event.time_ns / 1e9)


def _records(log: Path) -> Iterator[Event | WindowLine]:
    with contextlib.suppress(OSError, ValueError), contextlib.closing(LogLines(log)) as lines:
        for _, batch in lines.read():
            for record in parse_lines(batch):
                if isinstance(record, Event | WindowLine):
                    yield record


def _last_attempt(run: list[Peer]) -> list[Peer]:
    last = max(peer.attempt for peer in run)
    return [peer for peer in run if peer.attempt == last]


def _first_event(log: Path, listing: Listing) -> Event | None:
    with (
        contextlib.suppress(OSError, ValueError),
        contextlib.closing(LogLines(log, listing=listing)) as lines,
    ):
        _, batch = next(lines.read(), (None, []))
        if batch:
            return parse_event(batch[0])
    return None


def _claims(folder: Path) -> dict[int, Path]:
    """The files of the claims, by their number."""
    claims = {}
    for name in os.listdir(folder):
        if match := _CLAIM.fullmatch(name):
            claims[int(match[1])] = folder / name
    return claims


def _claimant(claim: Path) -> Peer | None:
    """The other process that made this claim, if it may be about to open its log."""
    with contextlib.suppress(OSError, ValueError):
        claimed = claim.stat().st_mtime
        if claimed < time.time() - _RECENT:
            return None
        fields = json.loads(_text_once_written(claim))
        if type(fields) is not dict or type(fields.get("run_id")) is not str:
            return None
        peer = Peer(claim, fields, claimed)
        is_live = peer.is_running_here() or not peer.is_here()
        if is_live and not peer.is_this_process():
            return peer
    return None


def _text_once_written(claim: Path) -> str:
    deadline = Deadline(_PATIENCE)
    while True:
        text = claim.read_text()
        if text or not deadline.left:
            return text
        native.sleep(_POLL)
