"""The lines of a log and of its rotated files, also while it grows."""

import codecs
import gzip
import io
import itertools
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from asyncmon.cli._errors import CommandError
from asyncmon.sinks._logfile import rotated_files
from asyncmon.sinks._reader import lines_of

_BATCH = 4096
_ENCODED = (b"\x1f\x8b", codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_ROTATED = re.compile(r"\.0\d{5,}(\.gz)?$")


@dataclass
class File:
    """One file of a log, and how far it has been read."""

    path: Path
    lines: int = 0
    bytes: int = 0


Batch = tuple[File, list[bytes]]


def logs_of(paths: Sequence[Path]) -> list["Log"]:
    """Each log once, however often it and its rotated files are named, as by `run.jsonl*`."""
    logs = {path.resolve(): Log(path) for path in paths}
    return [
        log
        for path, log in logs.items()
        if not _ROTATED.search(path.name) or Path(_ROTATED.sub("", str(path))) not in logs
    ]


class Log:
    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise CommandError(f"{path} is a folder; name the logs in it, such as {path}/*.jsonl")
        self.path = path
        # Rotated files lie beside a link's target.
        self._real = path.resolve() if path.is_symlink() and path.is_file() else path
        parts = list(self._rotated().values())
        if not parts or path.exists():  # between a rotation and the next write there is none
            parts.append(path)
        sizes = [part.stat() for part in parts]
        self.is_pipe = not stat.S_ISREG(sizes[-1].st_mode)
        self.size = sum(each.st_size for each in sizes)
        self.missed = 0
        """Rotated files that were deleted before they could be read."""
        self.cut: list[str] = []
        """A sentence on each of its files that ends too soon."""
        self.current = File(path)
        self._newest: int | None = None  # the number of the last rotated file that has been read
        self._stream: io.BufferedReader | None = None
        self._is_plain = False
        self._read_before = 0

    @property
    def position(self) -> int:
        return self._read_before + self.current.bytes

    def read(self, *, growing: bool) -> Iterator[Batch]:
        """What is new. If the log is `growing`, a line without its end waits for the next call."""
        while True:
            if self._stream is None:
                yield from self._open()
            if (stream := self._stream) is None or stream.closed:  # reading UTF-16 closes it
                return
            moved = growing and self._has_moved(stream)  # asked first: then nothing more can come
            yield from self._read(stream, whole_lines=growing and not moved)
            if not moved:
                return
            self.close()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None
            # If it was rotated, it got the next number.
            if (following := (self._newest or 0) + 1) <= max(self._rotated(), default=0):
                self._newest = following

    def _rotated(self) -> dict[int, Path]:
        try:
            return rotated_files(self._real)
        except OSError:  # its folder is missing or cannot be listed
            return {}

    def _has_moved(self, stream: io.BufferedReader) -> bool:
        try:
            return not os.path.samestat(self._real.stat(), os.fstat(stream.fileno()))
        except FileNotFoundError:
            return True

    def _open(self) -> Iterator[Batch]:
        """Read the rotated files that are new, and open the file that follows them."""
        while True:
            parts = self._rotated()
            for number, path in parts.items():
                if self._newest is None or number > self._newest:
                    self.missed += number - (self._newest or number - 1) - 1
                    self._newest = number
                    yield from self._read_part(path)
            try:
                stream = open(self._real, "rb")  # noqa: SIM115 (kept from one call to the next)
            except FileNotFoundError:
                return
            if self._rotated().keys() <= parts.keys():
                break
            stream.close()  # it was rotated meanwhile, so this is not the next file
        self._newest, self._stream = max(parts, default=0), stream
        self._begin(self.path)

    def _read_part(self, path: Path) -> Iterator[Batch]:
        self._begin(path)
        try:
            with open(path, "rb") as stream:
                yield from self._read(stream, whole_lines=False)
        except FileNotFoundError:
            self.missed += 1

    def _begin(self, path: Path) -> None:
        self._read_before, self.current = self.position, File(path)

    def _read(self, stream: io.BufferedReader, whole_lines: bool) -> Iterator[Batch]:
        if not self.is_pipe:
            if os.fstat(stream.fileno()).st_size < self.current.bytes:  # emptied in place
                self._begin(self.current.path)
            # Seeking within the buffer would keep a torn tail that the writer has since removed.
            stream.seek(0, os.SEEK_END)
            stream.seek(self.current.bytes)
        file = self.current
        if not file.bytes:
            self._is_plain = not stream.peek(2).startswith(_ENCODED)
        elif not self._is_plain:  # it cannot be resumed in the middle
            return
        if not self._is_plain:
            yield from self._read_encoded(stream, file)
            return
        for lines in _batched(stream):
            whole = _whole(lines) if whole_lines else lines
            file.bytes += sum(map(len, whole))
            if whole:
                yield file, whole
            if len(whole) < len(lines):
                return

    def _read_encoded(self, stream: io.BufferedReader, file: File) -> Iterator[Batch]:
        try:
            for lines in _batched(lines_of(stream)):
                file.bytes = file.bytes + 1 if stream.closed or self.is_pipe else stream.tell()
                yield file, lines
        except EOFError:
            self.cut.append(f"{file.path}: the gzip data is cut short.")
        except (gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise CommandError(f"{file.path} is damaged: {error}") from None


def _whole(lines: list[bytes]) -> list[bytes]:
    return list(itertools.takewhile(lambda line: line.endswith(b"\n"), lines))


def _batched(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Lines that came before an error, such as the end of a cut gzip file, are not lost to it."""
    remaining = iter(lines)
    while True:
        batch: list[bytes] = []
        try:
            batch.extend(itertools.islice(remaining, _BATCH))
        except Exception:
            yield batch
            raise
        if not batch:
            return
        yield batch
