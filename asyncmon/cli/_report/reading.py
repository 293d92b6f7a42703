"""Feeding logs to a report, and telling a foreign file from a log with a few bad lines."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from asyncmon import Event, StatEvent
from asyncmon.cli._errors import CommandError
from asyncmon.cli._report.files import File, Log
from asyncmon.cli._report.report import MOST, Report
from asyncmon.cli._report.windows import Window, decode_window, window_of
from asyncmon.cli._text import counted
from asyncmon.sinks._foreign import decode_foreign
from asyncmon.sinks._format import NewerFormatError, decode
from asyncmon.sinks._reader import parse_line

_PATIENCE = 1000  # bad lines before the first good one
_LONGEST_REASON = 120

_decode_object = msgspec.json.Decoder(dict).decode


@dataclass
class _Health:
    good: int = 0
    bad: int = 0
    first_bad: str = ""


class Reader:
    def __init__(self, logs: list[Log], report: Report) -> None:
        self.logs = logs
        self.report = report
        self._health = {log: _Health() for log in logs}
        self._has_read = False

    def read(self, *, growing: bool) -> Iterator[None]:
        """Read what is new, with a pause after each batch of lines."""
        for log, health in self._health.items():
            for file, lines in log.read(growing=growing):
                self._add(log, file, lines)
                if not health.good and health.bad >= _PATIENCE:
                    break
                yield
            # A log that was empty at first may get a banner before its first event.
            if not health.good and health.bad >= (_PATIENCE if self._has_read else 1):
                raise CommandError(
                    f"{log.path} is no JSON log from asyncmon or structlog ({health.first_bad})"
                )
        self._has_read = True

    def check_not_empty(self) -> None:
        """One empty log among others is only a note: its rank may have had nothing to say."""
        if not any(health.good for health in self._health.values()):
            names = ", ".join(str(log.path) for log in self.logs)
            cut = any(log.cut for log in self.logs)
            state = "cut short before the first event" if cut else "empty"
            raise CommandError(f"{names} {'is' if len(self.logs) == 1 else 'are'} {state}")

    def notes(self) -> list[str]:
        """All that the report lacks."""
        notes = []
        for log, health in self._health.items():
            if not health.good:
                notes.append(f"{log.path} has no events.")
            if health.bad:
                notes.append(f"Skipped {counted(health.bad, 'bad line')}, first {health.first_bad}")
            if log.missed:
                notes.append(f"{log.path}: {counted(log.missed, 'rotated file')} went missing.")
            notes += log.cut[:3]
        if missing := self.report.missing_ranks:
            ranks = textwrap.shorten(", ".join(map(str, sorted(missing))), 60, placeholder=" ...")
            notes.append(f"Merged stats lack some samples of these ranks: {ranks}.")
        for kind, count in self.report.left_out.items():
            notes.append(
                f"Only {MOST:,} {kind} are kept, which left out {counted(count, 'record')}. "
                "Choose among them with --match."
            )
        return notes

    def _add(self, log: Log, file: File, lines: list[bytes]) -> None:
        health = self._health[log]
        add_window, add_event = self.report.add_window, self.report.add_event
        for number, line in enumerate(lines, file.lines + 1):
            try:
                found = _decode(line)
            except ValueError as error:
                _note_bad_line(f"{file.path}:{number}", line, error, log, health)
                continue
            if isinstance(found, Window):
                add_window(found)
            elif found is not None:
                add_event(found)
            health.good += found is not None
        file.lines += len(lines)


def _decode(line: bytes) -> Window | Event | None:
    """msgspec is faster and stricter than the log's own reader, which gets what it refuses."""
    event: Event | None
    try:
        if b'"stat":' in line:
            return decode_window(line)
        record = _decode_object(line)
        event = decode(record) if type(record.get("asyncmon")) is int else decode_foreign(record)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        event = parse_line(line)
    return window_of(event) if type(event) is StatEvent else event


def _note_bad_line(place: str, line: bytes, error: ValueError, log: Log, health: _Health) -> None:
    if isinstance(error, NewerFormatError):
        raise CommandError(f"{place}: {error}") from None
    if line.startswith((b"{", b"\0")) and not (
        line.endswith(b"\n") or line.rstrip().endswith(b"}")
    ):
        log.cut.append(f"{place}: the last line is cut short.")
        return
    health.bad += 1
    if not health.first_bad:
        why = str(error)
        health.first_bad = f"{place}: {why[:_LONGEST_REASON]}{'...' * (len(why) > _LONGEST_REASON)}"
