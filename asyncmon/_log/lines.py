"""The lines of a log and of its rotated files, also while it grows."""

import contextlib
import errno
import functools
import gzip
import io
import json
import os
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from asyncmon._log import parts
from asyncmon._runtime.descriptors import has_room_beyond

_BATCH_BYTES = 2**16

FileAndLine = tuple[str, int]  # a file's name, and a line's number in it


@dataclass
class FileProgress:
    """One file of a log, and how much of it has been read."""

    name: str
    lines: int = 0
    """How many came before the current batch."""
    bytes: int = 0
    is_resumable: bool = True
    """False once lines have come out of gzip or UTF-16, which cannot be entered in the middle."""


LineBatch = tuple[FileProgress, list[bytes]]


class LogLines:
    """Gives each line once, as UTF-8, however the writer rotates the log meanwhile.

    `name` is what messages call the log, and `listing` is a recent one of its folder. The parts of
    a tracked log count even without `rotated`, as nobody asked for those. Raises `OSError` if there
    is no such log.
    """

    def __init__(
        self,
        path: Path,
        *,
        rotated: bool = True,
        name: str | None = None,
        listing: parts.Listing | None = None,
    ) -> None:
        self.name = name or str(path)
        self._path = path
        if path.is_symlink() and path.is_file():
            self._path = path.resolve()  # rotated files lie beside a link's target
            listing = None
        self._with_parts = rotated or parts.is_tracked(self._path)
        self.unlisted = ""
        """A sentence, if its folder cannot be listed."""
        self._numbers = self._list(listing)
        self._status = _status_of(path)  # of the file that comes after those parts
        if self._status is None:
            self._numbers = self._list()
            if not self._numbers:  # between a rotation and the next write there are only parts
                raise _not_found(path)
        self.missed = 0
        """How many rotated files were deleted before they could be read."""
        self.first_missed = ""
        self.cut: list[str] = []
        """A sentence on each gzipped file that ends too soon."""
        self._file = FileProgress(self.name)
        self._is_in_last_file = False  # whether `_file` is of the one with `_status`
        self._newest = 0  # the number of the last part that has been read
        self._stream: io.BufferedReader | None = None
        self._read_before = 0  # the bytes of the files before the current one

    @functools.cached_property
    def size(self) -> int:
        """How many bytes of text it has."""
        files = [parts.find_part(self._path, number) for number in self._numbers]
        if self._status is not None:
            files.append((self._path, self._status))
        return sum(parts.text_bytes(*file) for file in files if file)

    @property
    def position(self) -> int:
        """How many bytes of text have been read."""
        return self._read_before + self._file.bytes

    def read(self, *, growing: bool = False) -> Iterator[LineBatch]:
        """What is new. If the log is `growing`, a line without its end waits for the next call."""
        while True:
            if self._stream is None:
                yield from self._open(growing)
            stream = self._stream
            if stream is None:
                return
            # Asked before reading, since nothing more can come once it has moved.
            has_moved = growing and not self._is_last_file(_status_of(self._path))
            for file, lines in self._read(stream, whole_lines=growing and not has_moved):
                if not file.lines and parts.is_tracked(self._path):
                    self._expect_parts(lines[0])
                yield file, lines
            if not has_moved:
                # While it is open, its last lines can be read wherever it is moved to.
                if stream.closed or not has_room_beyond(stream.fileno()):  # UTF-16 closes it
                    self.close()
                return
            self.close()
            self._is_in_last_file = False
            # A listing can miss a part that is renamed meanwhile, and `backups` can delete it.
            if self._has_part_after([self._newest]) or self._newest < max(self._list(), default=0):
                self._newest += 1

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _list(self, listing: parts.Listing | None = None) -> list[int]:
        if not self._with_parts:
            return []
        try:
            return listing.parts_of(self._path) if listing else parts.parts_of(self._path)
        except OSError as error:
            self.unlisted = (
                f"{self.name}: rotated files may be left out, as its folder cannot be listed "
                f"({error.strerror})."
            )
            return parts.first_parts(self._path)

    def _is_last_file(self, status: os.stat_result | None) -> bool:
        if status is None or self._status is None:
            return status is self._status
        return os.path.samestat(status, self._status)

    def _has_part_after(self, numbers: list[int]) -> bool:
        following = max(numbers, default=0) + 1
        return self._with_parts and parts.find_part(self._path, following) is not None

    def _open(self, growing: bool) -> Iterator[LineBatch]:
        """Open the last file, and read the parts that come before it."""
        status = self._open_last_file()
        known = [*self._numbers, self._newest]
        # The system may give a new file the number of one that was compressed, so both are asked.
        if self._is_last_file(status) and not self._has_part_after(known):
            if self._is_in_last_file:
                return
        else:
            self._catch_up()
        if self._stream is None and not (growing or self._numbers):
            raise _not_found(self._path)
        yield from self._read_parts()
        self._is_in_last_file = self._stream is not None
        if self._is_in_last_file:
            self._newest = max(self._numbers, default=0)
            self._begin(self.name)

    def _open_last_file(self) -> os.stat_result | None:
        self.close()
        try:
            self._stream = _open_binary(self._path)
        except FileNotFoundError:
            return None
        return os.fstat(self._stream.fileno())

    def _catch_up(self) -> None:
        """List the parts and open the file after them, with no rotation in between."""
        numbers = self._list()
        while True:
            self._numbers = numbers
            self._status = self._open_last_file()
            numbers = self._list()
            is_newer = max(numbers, default=0) > max(self._numbers, default=0)
            if not (is_newer or self._has_part_after(numbers)):
                return
            if not is_newer:  # a listing can miss a file that is renamed meanwhile
                numbers = [*numbers, max(numbers, default=0) + 1]

    def _read_parts(self) -> Iterator[LineBatch]:
        has_begun = self._newest or self._is_in_last_file
        if self._numbers and not has_begun and not parts.is_tracked(self._path):
            self._newest = self._numbers[0] - 1  # `backups` may have deleted the earlier ones
        for listed in self._numbers:
            while self._newest < listed:
                self._newest += 1
                is_found = yield from self._read_part(self._newest)
                if not is_found:
                    gone = range(self._newest, max(listed, self._newest + 1))
                    self._miss(gone)
                    self._newest = gone[-1]

    def _read_part(self, number: int) -> Generator[LineBatch, None, bool]:
        """It returns whether that part is there. One that was emptied counts as missed."""
        # If it was the last file when that was closed, some of its lines have been given.
        given = self._file.lines if self._is_in_last_file else 0
        self._is_in_last_file = False
        for path in parts.forms_of(self._path, number):
            with contextlib.suppress(FileNotFoundError), _open_binary(path) as stream:
                self._begin(str(Path(self.name).with_name(path.name)))
                yield from _after(given, self._read(stream, whole_lines=False))
                if not self._file.lines:
                    self._miss(range(number, number + 1))
                return True
        return False

    def _expect_parts(self, first_line: bytes) -> None:
        """The last file says how many parts came before it, which no gap in their numbers does."""
        count = parts.parts_before(first_line)
        if count > self._newest:
            self._miss(range(self._newest + 1, count + 1))
            self._newest = count

    def _miss(self, numbers: range) -> None:
        if not self.missed:
            plain, _ = parts.forms_of(Path(self.name), numbers[0])
            self.first_missed = str(plain)
        self.missed += len(numbers)

    def _begin(self, name: str) -> None:
        self._read_before = self.position
        self._file = FileProgress(name)

    def _read(self, stream: io.BufferedReader, whole_lines: bool) -> Iterator[LineBatch]:
        if stream.seekable() and self._file.is_resumable:
            # Seeking within the buffer would keep a torn tail that the writer has since removed.
            size = stream.seek(0, os.SEEK_END)
            if size < self._file.bytes:  # emptied in place
                self._begin(self._file.name)
            stream.seek(self._file.bytes)
        file = self._file
        if not file.is_resumable:
            return
        try:
            converted = None if file.bytes else _converted(stream)
            if converted is None:
                yield from _read_plain(file, stream, whole_lines)
                return
            for chunk in converted:
                file.is_resumable = False
                file.bytes += len(chunk)
                yield from _batch(file, chunk)
        except EOFError:
            self.cut.append(f"{file.name}: the gzip data is cut short.")
        except (gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise ValueError(f"{file.name} is damaged at line {file.lines + 1}: {error}") from None


def _status_of(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _not_found(path: Path) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))


def _after(count: int, batches: Iterator[LineBatch]) -> Iterator[LineBatch]:
    """Without the first lines of their file."""
    for file, lines in batches:
        skipped = max(count - file.lines, 0)
        if skipped < len(lines):
            yield replace(file, lines=file.lines + skipped), lines[skipped:]


def _open_binary(path: Path) -> io.BufferedReader:
    return io.BufferedReader(io.FileIO(os.fspath(path)), _BATCH_BYTES)


def _converted(raw: io.BufferedReader) -> Iterator[bytes] | None:
    """Chunks of whole lines in UTF-8, or None if the file is that already."""
    is_gzip = raw.peek(2).startswith(parts.GZIP_START)
    stream: Any = gzip.GzipFile(fileobj=raw) if is_gzip else raw
    if json.detect_encoding(stream.peek(2)) == "utf-16":  # with a BOM, as from PowerShell's `>`
        return _recoded(stream)
    return _chunks(stream) if is_gzip else None


def _read_plain(
    file: FileProgress, stream: io.BufferedReader, whole_lines: bool
) -> Iterator[LineBatch]:
    for chunk in _chunks(stream):
        taken = _whole_lines(chunk) if whole_lines else chunk
        file.bytes += len(taken)
        yield from _batch(file, taken)
        if len(taken) < len(chunk):
            return


def _batch(file: FileProgress, chunk: bytes) -> Iterator[LineBatch]:
    """Give the chunk's lines, and count them once they have been used."""
    lines = io.BytesIO(chunk).readlines()
    if lines:
        yield file, lines
        file.lines += len(lines)


def _whole_lines(chunk: bytes) -> bytes:
    return chunk[: chunk.rfind(b"\n") + 1]


def _chunks(stream: io.BufferedReader) -> Iterator[bytes]:
    """Whole lines, as many as are at hand, so that a slow pipe is not waited for."""
    while chunk := stream.read1(_BATCH_BYTES):
        try:
            rest = b"" if chunk.endswith(b"\n") else stream.readline()
        except EOFError:  # cut gzip data, whose earlier lines still count
            yield _whole_lines(chunk)
            raise
        yield chunk + rest


def _recoded(stream: IO[bytes]) -> Iterator[bytes]:
    with io.TextIOWrapper(stream, "utf-16") as text:
        yield from map(str.encode, text)
