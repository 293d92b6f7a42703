"""The lines of a log and of its rotated files, also while it grows."""

import contextlib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_BATCH_BYTES = 2**16
_GZIP = b"\x1f\x8b"
_LOG_SUFFIXES = (".jsonl", ".jsonl.gz")
# The zero keeps out a user's own copies with a date, which `backups` must not delete.
ROTATED_SUFFIX = re.compile(r"\.(?P<number>0\d{5,})(?P<gzipped>\.gz)?$")

# `track` rotates none. Looking for each one's parts would list a folder of many ranks as often.
_TRACKED = re.compile(r"attempt\d+-(pid|rank|slot)\d+-\w{6}\.jsonl")

DEFAULT_RUNS = Path("runs")
"""Where the command line puts runs, and looks for them."""

FileAndLine = tuple[str, int]  # a file's name, and a line's number in it


def logs_in(folder: Path) -> list[Path]:
    """The logs in a folder, each once, also one of which only rotated files are there."""
    names = set()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # it went while followed
        names = {ROTATED_SUFFIX.sub("", name) for name in os.listdir(folder)}
    names -= {f"{name}.gz" for name in names}  # while gzip is at work there are both
    visible = [name for name in names if not name.startswith(".")]
    return [folder / name for name in sorted(visible) if name.endswith(_LOG_SUFFIXES)]


def rotated_files(path: Path) -> dict[int, Path]:
    """The earlier parts of the log at `path`, by number, oldest first. They may be gzipped."""
    found = {}
    for name in os.listdir(path.parent):
        if not name.startswith(path.name):
            continue
        suffix = ROTATED_SUFFIX.fullmatch(name, len(path.name))
        if suffix is None:
            continue
        number = int(suffix["number"])
        # While gzip is at work there are two of a number, and the plain one is whole.
        if number not in found or not suffix["gzipped"]:
            found[number] = path.with_name(name)
    return dict(sorted(found.items()))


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

    `name` is what messages call the log. Raises `OSError` if there is no such log.
    """

    def __init__(self, path: Path, *, rotated: bool = True, name: str | None = None) -> None:
        self.name = name or str(path)
        self._path = path
        if path.is_symlink() and path.is_file():
            self._path = path.resolve()  # rotated files lie beside a link's target
        self._with_rotated = rotated and not _TRACKED.fullmatch(self._path.name)
        files = list(self._rotated().values())
        if not files or path.exists():  # between a rotation and the next write there is none
            files.append(path)
        self.size = sum(file.stat().st_size for file in files)
        self.missed = 0
        """How many rotated files were deleted before they could be read."""
        self.first_missed = ""
        self.cut: list[str] = []
        """A sentence on each gzipped file that ends too soon."""
        self._file = FileProgress(self.name)
        self._newest: int | None = None  # the number of the last rotated file that has been read
        self._stream: io.BufferedReader | None = None
        self._read_before = 0  # the bytes of the files before the current one

    @property
    def position(self) -> int:
        """How many bytes of `size` have been read."""
        return self._read_before + self._file.bytes

    def read(self, *, growing: bool = False) -> Iterator[LineBatch]:
        """What is new. If the log is `growing`, a line without its end waits for the next call."""
        while True:
            if self._stream is None:
                yield from self._open(growing)
            stream = self._stream
            if stream is None or stream.closed:  # reading UTF-16 closes it
                return
            # Asked before reading, since nothing more can come once it has moved.
            has_moved = growing and self._has_moved(stream)
            yield from self._read(stream, whole_lines=growing and not has_moved)
            if not has_moved:
                return
            self.close()
            next_number = (self._newest or 0) + 1
            was_rotated = next_number <= max(self._rotated(), default=0)
            if was_rotated:
                self._newest = next_number

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _rotated(self) -> dict[int, Path]:
        if not self._with_rotated:
            return {}
        try:
            return rotated_files(self._path)
        except OSError:  # its folder is missing or cannot be listed
            return {}

    def _has_moved(self, stream: io.BufferedReader) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(stream.fileno()))
        except FileNotFoundError:
            return True

    def _open(self, growing: bool) -> Iterator[LineBatch]:
        """Open the newest file, and read the rotated files that come before it."""
        while True:
            earlier = self._rotated()
            try:
                self._stream = _open_binary(self._path)
            except FileNotFoundError:
                if not (growing or earlier):
                    raise
            if self._rotated().keys() <= earlier.keys():
                break
            self.close()  # it was rotated meanwhile, so a file may lie between the two
        for number, path in earlier.items():
            if self._newest is not None and number <= self._newest:
                continue
            if self._newest:
                self._miss(range(self._newest + 1, number))
            self._newest = number
            yield from self._read_rotated(number, path)
        if self._stream is not None:
            self._newest = max(earlier, default=0)
            self._begin(self.name)

    def _read_rotated(self, number: int, path: Path) -> Iterator[LineBatch]:
        self._begin(str(Path(self.name).with_name(path.name)))
        try:
            with _open_binary(path) as stream:
                yield from self._read(stream, whole_lines=False)
        except FileNotFoundError:
            self._miss(range(number, number + 1))

    def _miss(self, numbers: range) -> None:
        if numbers and not self.missed:
            self.first_missed = f"{self.name}.0{numbers[0]:05d}"
        self.missed += len(numbers)

    def _begin(self, name: str) -> None:
        self._read_before = self.position
        self._file = FileProgress(name)

    def _read(self, stream: io.BufferedReader, whole_lines: bool) -> Iterator[LineBatch]:
        if stream.seekable():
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
                if stream.seekable():
                    file.bytes = stream.tell()
                yield from _batch(file, chunk)
        except EOFError:
            self.cut.append(f"{file.name}: the gzip data is cut short.")
        except (gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise ValueError(f"{file.name} is damaged at line {file.lines + 1}: {error}") from None


def _open_binary(path: Path) -> io.BufferedReader:
    return io.BufferedReader(io.FileIO(os.fspath(path)), _BATCH_BYTES)


def _converted(raw: io.BufferedReader) -> Iterator[bytes] | None:
    """Chunks of whole lines in UTF-8, or None if the file is that already."""
    is_gzip = raw.peek(2).startswith(_GZIP)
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
