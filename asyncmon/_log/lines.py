"""The lines of a log and of its rotated files, also while it grows."""

import codecs
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_BATCH_BYTES = 2**16
_GZIP = b"\x1f\x8b"
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # what PowerShell's `>` writes
# The zero keeps out a user's own copies with a date, which `backups` must not delete.
_SUFFIXES = (".jsonl", ".jsonl.gz")
ROTATED_SUFFIX = re.compile(r"\.(0\d{5,})(\.gz)?$")


def rotated_files(path: Path) -> dict[int, Path]:
    """The earlier parts of the log at `path`, by number, oldest first. They may be gzipped."""
    names = (name for name in os.listdir(path.parent) if name.startswith(path.name))
    found = filter(None, (ROTATED_SUFFIX.fullmatch(name, len(path.name)) for name in names))
    # While gzip is at work there are two of a number, and the plain one is whole.
    ordered = sorted(found, key=lambda each: (int(each[1]), not each[2]))
    return {int(each[1]): path.with_name(each.string) for each in ordered}


@dataclass
class Part:
    """One file of a log, and how much of it came before the current batch of lines."""

    name: str
    lines: int = 0
    bytes: int = 0


Batch = tuple[Part, list[bytes]]


class LogLines:
    """Gives each line once, as UTF-8, however the writer rotates the log meanwhile.

    `name` is what messages call the log. Raises `OSError` if there is no such log.
    """

    def __init__(self, path: Path, *, rotated: bool = True, name: str | None = None) -> None:
        self.name = name or str(path)
        # Rotated files lie beside a link's target.
        self._path = path.resolve() if path.is_symlink() and path.is_file() else path
        self._with_rotated = rotated
        files = list(self._rotated().values())
        if not files or path.exists():  # between a rotation and the next write there is none
            files.append(path)
        self.size = sum(file.stat().st_size for file in files)
        self.missed = 0
        """How many rotated files were deleted before they could be read."""
        self.first_missed = ""
        self.cut: list[str] = []
        """A sentence on each gzipped file that ends too soon."""
        self._part = Part(self.name)
        self._newest: int | None = None  # the number of the last rotated file that has been read
        self._stream: io.BufferedReader | None = None
        self._is_plain = False
        self._read_before = 0

    @property
    def position(self) -> int:
        """How many bytes of `size` have been read."""
        return self._read_before + self._part.bytes

    def read(self, *, growing: bool = False) -> Iterator[Batch]:
        """What is new. If the log is `growing`, a line without its end waits for the next call."""
        while True:
            if self._stream is None:
                yield from self._open(growing)
            if (stream := self._stream) is None or stream.closed:  # reading UTF-16 closes it
                return
            moved = growing and self._has_moved(stream)  # asked first: then nothing more can come
            yield from self._read(stream, whole_lines=growing and not moved)
            if not moved:
                return
            self.close()
            # If it was rotated, it got the next number.
            if (following := (self._newest or 0) + 1) <= max(self._rotated(), default=0):
                self._newest = following

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _rotated(self) -> dict[int, Path]:
        try:
            return rotated_files(self._path) if self._with_rotated else {}
        except OSError:  # its folder is missing or cannot be listed
            return {}

    def _has_moved(self, stream: io.BufferedReader) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(stream.fileno()))
        except FileNotFoundError:
            return True

    def _open(self, growing: bool) -> Iterator[Batch]:
        """Open the newest file, and read the rotated files that come before it."""
        while True:
            earlier = self._rotated()
            try:
                self._stream = _open(self._path)
            except FileNotFoundError:
                if not (growing or earlier):
                    raise
            if self._rotated().keys() <= earlier.keys():
                break
            self.close()  # it was rotated meanwhile, so a file may lie between the two
        for number, path in earlier.items():
            if self._newest is None or number > self._newest:
                self._miss(range((self._newest or number - 1) + 1, number))
                self._newest = number
                yield from self._read_rotated(number, path)
        if self._stream is not None:
            self._newest = max(earlier, default=0)
            self._begin(self.name)

    def _read_rotated(self, number: int, path: Path) -> Iterator[Batch]:
        self._begin(str(Path(self.name).with_name(path.name)))
        try:
            with _open(path) as stream:
                yield from self._read(stream, whole_lines=False)
        except FileNotFoundError:
            self._miss(range(number, number + 1))

    def _miss(self, numbers: range) -> None:
        if numbers and not self.missed:
            self.first_missed = f"{self.name}.0{numbers[0]:05d}"
        self.missed += len(numbers)

    def _begin(self, name: str) -> None:
        self._read_before, self._part = self.position, Part(name)

    def _read(self, stream: io.BufferedReader, whole_lines: bool) -> Iterator[Batch]:
        if stream.seekable():
            # Seeking within the buffer would keep a torn tail that the writer has since removed.
            if stream.seek(0, os.SEEK_END) < self._part.bytes:  # emptied in place
                self._begin(self._part.name)
            stream.seek(self._part.bytes)
        part = self._part
        if not part.bytes:
            self._is_plain = not stream.peek(2).startswith((_GZIP, *_UTF_16))
        elif not self._is_plain:  # it cannot be resumed in the middle
            return
        if not self._is_plain:
            yield from self._read_encoded(stream, part)
            return
        for chunk in _chunks(stream):
            whole = chunk[: chunk.rfind(b"\n") + 1] if whole_lines else chunk
            part.bytes += len(whole)
            yield from _batch(part, whole)
            if len(whole) < len(chunk):
                return

    def _read_encoded(self, file: io.BufferedReader, part: Part) -> Iterator[Batch]:
        try:
            stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            is_utf_16 = stream.peek(2).startswith(_UTF_16)
            for chunk in _recoded(stream) if is_utf_16 else _chunks(stream):
                part.bytes = file.tell() if file.seekable() else 1
                yield from _batch(part, chunk)
        except EOFError:
            self.cut.append(f"{part.name}: the gzip data is cut short.")
        except (gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise ValueError(f"{part.name} is damaged at line {part.lines + 1}: {error}") from None


def _open(path: Path) -> io.BufferedReader:
    return io.BufferedReader(io.FileIO(os.fspath(path)), _BATCH_BYTES)


def _batch(part: Part, chunk: bytes) -> Iterator[Batch]:
    if lines := io.BytesIO(chunk).readlines():
        yield part, lines
        part.lines += len(lines)


def _chunks(stream: io.BufferedReader) -> Iterator[bytes]:
    """Whole lines, as many as are at hand, so that a slow pipe is not waited for."""
    while chunk := stream.read1(_BATCH_BYTES):
        try:
            rest = b"" if chunk.endswith(b"\n") else stream.readline()
        except EOFError:  # cut gzip data, whose earlier lines still count
            yield chunk[: chunk.rfind(b"\n") + 1]
            raise
        yield chunk + rest


def _recoded(stream: IO[bytes]) -> Iterator[bytes]:
    with io.TextIOWrapper(stream, "utf-16") as text:
        yield from map(str.encode, text)


def logs_in(folder: Path) -> list[Path]:
    names = set()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # it went while followed
        names = {ROTATED_SUFFIX.sub("", name) for name in os.listdir(folder)}
    # While gzip is at work there are both, and a leading dot marks a file of the system's.
    names -= {f"{name}.gz" for name in names}
    return [folder / n for n in sorted(names) if n.endswith(_SUFFIXES) and not n.startswith(".")]
