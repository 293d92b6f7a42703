"""Reading logs back, one line at a time."""

import codecs
import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from asyncmon._events.event import Event
from asyncmon._runtime.checks import brief
from asyncmon._runtime.complaints import complain
from asyncmon.sinks._checks import StrPath, check_path
from asyncmon.sinks._foreign import decode_foreign
from asyncmon.sinks._format import NewerFormatError, decode
from asyncmon.sinks._logfile import rotated_files

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_WARNINGS = 10  # for one file
_PADDING = " \t\r\n\ufeff"  # joining files leaves a BOM at the start of any line

_parse_json = json.JSONDecoder().raw_decode


def read_events(
    path: StrPath, *, rotated: bool = False, skip_bad_lines: bool = False
) -> Iterator[Event]:
    """The events of a log from `JsonlSink` or from structlog's `JSONRenderer`, gzipped or not.

    With `rotated`, the files rotated out of `path` come first. A torn last line is skipped with
    a warning. Any other bad line raises a `ValueError` that names it, unless `skip_bad_lines`.
    """
    log = check_path(path)
    if not (rotated and rotated_files(log)):  # after a rotation there may be no new file yet
        log.stat()  # so that a missing file fails here, not at the first event
    return _read_rotated(log, skip_bad_lines) if rotated else _read_file(log, skip_bad_lines)


def _read_file(path: Path, skip_bad_lines: bool) -> Iterator[Event]:
    with open(path, "rb") as file:
        yield from events_of(lines_of(file), str(path), skip_bad_lines)


def _read_rotated(log: Path, skip_bad_lines: bool) -> Iterator[Event]:
    """The newest file is opened first, so that a writer's rotations leave no gap before it."""
    with contextlib.ExitStack() as stack:
        newest = None
        with contextlib.suppress(FileNotFoundError):
            newest = stack.enter_context(open(log, "rb"))
        for path in rotated_files(log).values():
            try:
                if newest and os.path.samestat(path.stat(), os.fstat(newest.fileno())):
                    break
                yield from _read_file(path, skip_bad_lines)
            except FileNotFoundError:
                complain(f"{path}: skipped, as it was removed before its turn came")
        if newest:
            yield from events_of(lines_of(newest), str(log), skip_bad_lines)


def lines_of(file: io.BufferedReader) -> Iterable[bytes]:
    """The UTF-8 lines of a file opened with "rb", gzipped or not. `file.tell()` shows progress."""
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    if stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's `>`
        with io.TextIOWrapper(stream, "utf-16") as text:
            yield from map(str.encode, text)
    else:
        yield from stream


def events_of(lines: Iterable[bytes], name: str, skip_bad_lines: bool = False) -> Iterator[Event]:
    """The events of one file's lines. `name` is for warnings and errors."""
    number = skipped = 0
    try:
        for number, line in enumerate(lines, 1):
            try:
                event = parse_line(line)
            except ValueError as error:
                if _is_torn(line, error):
                    complain(f"{name}:{number}: skipped a last line that was cut short")
                elif isinstance(error, NewerFormatError) or not skip_bad_lines:
                    raise ValueError(f"{name}:{number}: {error}") from None
                elif (skipped := skipped + 1) <= _MAX_WARNINGS:
                    complain(f"{name}:{number}: skipped, as {error}")
            else:
                if event is not None:
                    yield event
    except EOFError:
        complain(f"{name}:{number + 1}: skipped the rest, as the gzip data was cut short")
    except (gzip.BadGzipFile, zlib.error, UnicodeError) as error:
        raise ValueError(f"{name}:{number + 1}: the file is damaged ({error})") from None
    if skipped > _MAX_WARNINGS:
        complain(f"{name}: skipped {skipped} lines in all")


class _NotJsonError(ValueError):
    pass


def parse_line(line: bytes) -> Event | None:
    """A line's event, or None if it is blank. Raises `ValueError` with the reason."""
    try:
        text = line.decode().strip(_PADDING)
        if not text:
            return None
        record, end = _parse_json(text)
    except UnicodeDecodeError as error:
        raise _NotJsonError(f"it is not UTF-8 text, at byte {error.start + 1}") from None
    except (ValueError, RecursionError):
        raise _NotJsonError(f"it is not one JSON object: {brief(text)}") from None
    if end != len(text) or type(record) is not dict:
        raise ValueError(f"it is not one JSON object: {brief(text)}")
    if "asyncmon" in record and ("time_ns" in record or type(record["asyncmon"]) is int):
        return decode(record)
    return decode_foreign(record)


def _is_torn(line: bytes, error: ValueError) -> bool:
    # A power cut can leave zeros where the last write should be.
    begins_well = line.removeprefix(codecs.BOM_UTF8).startswith((b"{", b"\0"))
    return isinstance(error, _NotJsonError) and begins_well and not line.endswith(b"\n")
