"""Reading logs back. Every line that asyncmon reads becomes a record here."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from asyncmon._events.event import Event
from asyncmon._log.decoder import NewerFormatError, decode, is_ours
from asyncmon._log.foreign import decode_foreign
from asyncmon._log.format import Record
from asyncmon._log.lines import LogLines
from asyncmon._log.windows import WindowLine, decode_window, window_of
from asyncmon._runtime.checks import brief
from asyncmon._runtime.warn import warn_now

_MAX_WARNINGS = 10
_IS_AN_ARRAY = "it is a JSON array, and a log has one object a line: try jq -c '.[]'"

# A parsed line is None if it is blank, and the reason if it is bad.
ParsedLine = WindowLine | Event | ValueError | None

_decode_strict_json = msgspec.json.Decoder(dict).decode


def read_events(
    path: str | os.PathLike[str], *, rotated: bool = False, skip_bad_lines: bool = False
) -> Iterator[Event]:
    """The events of a log from `JsonlSink` or from structlog's `JSONRenderer`, gzipped or not.

    With `rotated`, the files rotated out of `path` come first. A torn last line is skipped with
    a warning. Any other bad line raises a `ValueError` that names it, unless `skip_bad_lines`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's name, as a str or a Path, not {brief(path)}")
    return _events(LogLines(Path(path).expanduser(), rotated=rotated), skip_bad_lines)


def _events(log: LogLines, skip_bad_lines: bool) -> Iterator[Event]:
    skipped = 0
    try:
        for file, lines in log.read():
            for number, line in enumerate(lines, file.lines + 1):
                try:
                    event = parse_event(line)
                except ValueError as error:
                    where = f"{file.name}:{number}"
                    if is_torn(line, error):
                        warn_now(f"{where}: skipped a last line that was cut short")
                        continue
                    if isinstance(error, NewerFormatError) or not skip_bad_lines:
                        raise ValueError(f"{where}: {error}") from None
                    skipped += 1
                    if skipped <= _MAX_WARNINGS:
                        warn_now(f"{where}: skipped, as {error}")
                else:
                    if event is not None:
                        yield event
    finally:
        log.close()
        _warn_of_gaps(log)
    if skipped > _MAX_WARNINGS:
        warn_now(f"{log.name}: skipped {skipped} lines in all")


def _warn_of_gaps(log: LogLines) -> None:
    for note in log.cut:
        warn_now(note)
    if log.unlisted:
        warn_now(log.unlisted)
    if log.missed:
        note = f"{log.first_missed}: skipped, as it was removed before its turn came"
        if log.missed > 1:
            note += f", and so were {log.missed - 1} more"
        warn_now(note)


def parse_event(line: bytes) -> Event | None:
    """A line's event, or None if it is blank. Raises `ValueError` with the reason."""
    record = _record_of(line)
    if record is None:
        return None
    if is_ours(record):
        return decode(record)
    return decode_foreign(record)


def parse_lines(lines: list[bytes]) -> list[ParsedLine]:
    """What `parse_event` returns or raises for each line, but with windows in a cheaper form."""
    parsed: list[ParsedLine] = []
    remaining = iter(lines)
    for line in remaining:
        if line.find(b'"stat":') >= 0:  # `in` is slower on bytes
            try:
                # Windows come in long rows. `extend` keeps those before a line that is none.
                parsed.append(decode_window(line))
                parsed.extend(map(decode_window, remaining))
                break
            except (msgspec.MsgspecError, ValueError, RecursionError):
                line = lines[len(parsed)]  # the one that was refused
        try:
            record = _record_of(line)
            if record is None:
                parsed.append(None)
            elif not is_ours(record):
                parsed.append(decode_foreign(record))
            elif "stat" in record:
                parsed.append(window_of(record))
            else:
                parsed.append(decode(record))
        except ValueError as error:
            parsed.append(error.with_traceback(None))
    return parsed


class _NotJsonError(ValueError):
    """The line may only be unfinished."""


def _record_of(line: bytes) -> Record | None:
    """None for a blank line. Raises `ValueError` with the reason."""
    try:
        return _decode_strict_json(line)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        pass
    try:
        text = line.decode().strip(" \t\r\n\ufeff")  # joined files have a BOM each
    except UnicodeDecodeError as error:
        raise _NotJsonError(f"it is not UTF-8 text, at byte {error.start + 1}") from None
    if not text:
        return None
    if text == "[":  # an array that goes on over many lines
        raise ValueError(_IS_AN_ARRAY)
    try:
        # structlog writes NaN and lone surrogates, which only Python's own parser takes.
        record, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        raise _NotJsonError(f"it is not one JSON object: {brief(text)}") from None
    if type(record) is list:
        raise ValueError(_IS_AN_ARRAY)
    if text.startswith("\r", end):
        raise ValueError("it is not one JSON object, as the lines end in CR alone; use LF or CRLF")
    if end != len(text) or type(record) is not dict:
        raise ValueError(f"it is not one JSON object: {brief(text)}")
    return record


def is_torn(line: bytes, error: ValueError) -> bool:
    """Whether a bad line is the last of its file, and its writer was stopped in the middle."""
    if not isinstance(error, _NotJsonError) or line.endswith(b"\n"):
        return False
    # A power cut can leave zeros where the last write should be.
    return line.decode("utf-8-sig", "replace").startswith(("{", "\0"))
