"""Reading logs back. Every line that asyncmon reads becomes a record here."""

import codecs
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from asyncmon._events.event import Event
from asyncmon._log.decoder import NewerFormatError, decode, is_ours
from asyncmon._log.foreign import decode_foreign
from asyncmon._log.lines import LogLines
from asyncmon._log.windows import WindowLine, decode_window, window_of
from asyncmon._runtime.checks import brief
from asyncmon._runtime.warn import warn_now

_MAX_WARNINGS = 10
_PADDING = " \t\r\n\ufeff"  # joining files leaves a BOM at the start of any line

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
        for part, lines in log.read():
            for number, line in enumerate(lines, part.lines + 1):
                try:
                    event = parse_event(line)
                except ValueError as error:
                    if is_torn(line, error):
                        warn_now(f"{part.name}:{number}: skipped a last line that was cut short")
                    elif isinstance(error, NewerFormatError) or not skip_bad_lines:
                        raise ValueError(f"{part.name}:{number}: {error}") from None
                    elif (skipped := skipped + 1) <= _MAX_WARNINGS:
                        warn_now(f"{part.name}:{number}: skipped, as {error}")
                else:
                    if event is not None:
                        yield event
    finally:
        log.close()
        for note in log.cut:
            warn_now(note)
        if log.missed:
            more = f", and so were {log.missed - 1} more" * (log.missed > 1)
            warn_now(f"{log.first_missed}: skipped, as it was removed before its turn came{more}")
    if skipped > _MAX_WARNINGS:
        warn_now(f"{log.name}: skipped {skipped} lines in all")


def parse_event(line: bytes) -> Event | None:
    """A line's event, or None if it is blank. Raises `ValueError` with the reason."""
    if (record := _record_of(line)) is None:
        return None
    return decode(record) if is_ours(record) else decode_foreign(record)


def parse_lines(lines: list[bytes]) -> list[WindowLine | Event | ValueError | None]:
    """What `parse_event` returns or raises for each line, but with windows in a cheaper form."""
    records: list[WindowLine | Event | ValueError | None] = []
    remaining = iter(lines)
    for line in remaining:
        if b'"stat":' in line:
            try:
                # Windows come in long rows. `extend` keeps those before a line that is none.
                records.append(decode_window(line))
                records.extend(map(decode_window, remaining))
                break
            except (msgspec.MsgspecError, ValueError, RecursionError):
                line = lines[len(records)]
        try:
            if (record := _record_of(line)) is None:
                records.append(None)
            elif not is_ours(record):
                records.append(decode_foreign(record))
            else:
                records.append(window_of(record) if "stat" in record else decode(record))
        except ValueError as error:
            records.append(error.with_traceback(None))
    return records


class _NotJsonError(ValueError):
    pass


def _record_of(line: bytes) -> dict[str, Any] | None:
    try:
        return _decode_strict_json(line)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        pass
    # structlog writes NaN and lone surrogates, which only Python's own parser takes.
    try:
        if not (text := line.decode().strip(_PADDING)):
            return None
        record, end = ([], 1) if text == "[" else json.JSONDecoder().raw_decode(text)
    except UnicodeDecodeError as error:
        raise _NotJsonError(f"it is not UTF-8 text, at byte {error.start + 1}") from None
    except (ValueError, RecursionError):
        raise _NotJsonError(f"it is not one JSON object: {brief(text)}") from None
    if type(record) is list:
        raise ValueError("it is a JSON array, and a log has one object a line: try jq -c '.[]'")
    if text.startswith("\r", end):
        raise ValueError("it is not one JSON object, as the lines end in CR alone; use LF or CRLF")
    if end != len(text) or type(record) is not dict:
        raise ValueError(f"it is not one JSON object: {brief(text)}")
    return record


def is_torn(line: bytes, error: ValueError) -> bool:
    """Whether a bad line is the last of its file, and its writer was stopped in the middle."""
    # A power cut can leave zeros where the last write should be.
    begins_well = line.removeprefix(codecs.BOM_UTF8).startswith((b"{", b"\0"))
    return isinstance(error, _NotJsonError) and begins_well and not line.endswith(b"\n")
