"""A file of lines that several processes append to, and that is rotated by size.

Invariant: whoever holds the file's lock finds it ending with a whole line, or makes it so.
"""

import contextlib
import json
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from io import FileIO
from pathlib import Path

from asyncmon._log import parts
from asyncmon._log.compression import compress
from asyncmon._log.format import LINE_START
from asyncmon._log.unasked import make_unasked
from asyncmon._runtime import native
from asyncmon._runtime.atomic import OrderedWeakSet
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.descriptors import Descriptor
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.warn import warn, warn_once

if sys.platform != "win32":
    import fcntl

_APPENDING = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_CHUNK_BYTES = 2**16
_ROTATION_RETRY = 0.1  # seconds

_files: OrderedWeakSet["LogFile"] = OrderedWeakSet()


class LogFile:
    """Appends lines with no buffer, so a kill loses none, and a fork inherits none.

    It stays at its path. But if it `moves_with_folder`, it stays in its folder, wherever that goes,
    and comes back after a deletion only through `begin_anew`.
    """

    def __init__(
        self,
        path: Path,
        max_bytes: int | None = None,
        backups: int | None = None,
        moves_with_folder: bool = False,
    ) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._backups = backups
        self._descriptor: Descriptor | None = None
        self._moves_with_folder = moves_with_folder and os.open in os.supports_dir_fd
        self._folder: Descriptor | None = None
        self._next_rotation = Deadline(0)  # after one has failed, the file grows until then
        self.last_part = 0
        """The number of the latest that it has made."""
        self._open()  # now, so that a bad path fails where it was given
        self.reopen()
        _files.add(self)

    def folder_now(self) -> Path:
        """The folder that it is in. Only Linux tells where an open folder has gone."""
        if self._folder is not None and self._folder.is_open():
            with contextlib.suppress(OSError):
                found = Path(f"/proc/self/fd/{self._folder.number}").resolve(strict=True)
                if found != self._path.parent.resolve():
                    return found
        return self._path.parent

    def append(self, pieces: Iterable[bytes]) -> None:
        """Write pieces of whole lines. If that fails, those in the current file are taken back."""
        rest = iter(pieces)
        lines = next(rest, b"")
        with self._threads:
            while lines:
                with self._locked() as (file, size):
                    lines = self._fill(file, size, lines, rest)
                    if lines:
                        self._rotate()

    def size(self) -> int:
        """Of the file, after the latest write."""
        return self._clean_size

    def has_parts(self) -> bool:
        """Whether the latest part that it has made is still there."""
        return parts.find_part(self._path_now(), self.last_part) is not None

    def is_deleted(self) -> bool:
        """Whether it `moves_with_folder`, and the open file has been deleted."""
        descriptor = self._descriptor
        if self._folder is None or descriptor is None or not descriptor.is_open():
            return False
        had_links = descriptor.status.st_nlink > 0  # not every file system counts them
        return had_links and os.fstat(descriptor.number).st_nlink == 0

    def begin_anew(self, wait: Callable[[Path, os.stat_result], None]) -> None:
        """Call `wait` on its folder, and have the next write replace one that `is_deleted`."""
        assert self._folder is not None
        wait(self.folder_now(), self._folder.status)
        with self._threads:
            self._close()
            self._clean_size = 0

    def begin_part(self) -> None:
        """Rotate it now. If that fails, it warns and goes on with the same file."""
        with self._threads:
            if self._next_rotation.left:
                return
            with self._locked():
                self._rotate()
            with self._locked():  # so that others find a file there, and this process at work on it
                pass

    def compress_parts(self) -> None:
        """Gzip the newest, and those before it that a kill or an error has left plain."""
        path = self._path_now()
        try:
            for number in range(self.last_part, 0, -1):
                if not compress(path, number):
                    break
        except OSError as error:
            warn_once((compress, self._path), f"a part of {path} stays uncompressed: {error}")

    def close(self) -> None:
        with self._threads:
            self._close()
            if self._folder is not None:
                self._path = self._path_now()
                self._folder.close()

    def reopen(self) -> None:
        """Open it anew at the next write. `flock` cannot part those who share an open file."""
        self._threads = native.Lock()
        self._close()

    def _path_now(self) -> Path:
        return self.folder_now() / self._path.name

    def _open(self) -> Descriptor:
        _, folder = self._place()
        if not self._moves_with_folder:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        elif folder is None:
            make_unasked(self._path.parent)
            self._folder = Descriptor(os.open(self._path.parent, os.O_RDONLY))
        name, folder = self._place()
        self._descriptor = Descriptor(os.open(name, _APPENDING, 0o666, dir_fd=folder))
        self._clean_size = 0  # a size at which the file is known to end with a whole line
        return self._descriptor

    def _place(self) -> tuple[Path | str, int | None]:
        """Its name in the open folder, unless that is closed or deleted. Or else its path."""
        folder = self._folder
        if folder is not None and folder.is_open() and os.fstat(folder.number).st_nlink:
            return self._path.name, folder.number
        return self._path, None

    def _close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            descriptor.close()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[tuple[FileIO, int | None]]:
        """The file that is in its place now, and its size. A pipe or a device has none."""
        while True:
            descriptor = self._descriptor
            if descriptor is None or not descriptor.is_open():
                descriptor = self._open()
            file = FileIO(descriptor.number, "r+", closefd=False)
            with _exclusively(file, self._path):
                status = self._status(descriptor)
                if status is not None:
                    size = None
                    if stat.S_ISREG(status.st_mode):
                        size = self._mend(file, status.st_size)
                    yield file, size
                    return
            self._close()

    def _status(self, descriptor: Descriptor) -> os.stat_result | None:
        """None if the open file has been rotated or deleted, and a new one is due."""
        name, folder = self._place()
        try:
            status = os.stat(name, dir_fd=folder)
        except FileNotFoundError:
            if self.is_deleted():  # these lines go with it
                return os.fstat(descriptor.number)
            return None
        return status if os.path.samestat(status, descriptor.status) else None

    def _mend(self, file: FileIO, size: int) -> int:
        """Make the file end with a whole line, and return its size."""
        if size == self._clean_size:
            return size
        tail = _unfinished_line(file, size)
        if not tail:
            return size
        if not _is_torn(tail):  # it is someone's data, and lacks only its newline
            return size + file.write(b"\n")
        warn(f"{self._path}: removed {len(tail)} bytes of a line that a writer left unfinished")
        return file.truncate(size - len(tail))

    def _fitting(self, lines: bytes, size: int) -> int:
        """How many bytes of `lines` go into a file of this size."""
        if self._max_bytes is None or self._next_rotation.left:
            return len(lines)
        room = max(self._max_bytes - size, 0)
        count = lines.rfind(b"\n", 0, room) + 1
        if not count and not size:  # an empty file takes a line of any length
            return lines.index(b"\n") + 1
        return count

    def _fill(self, file: FileIO, start: int | None, lines: bytes, rest: Iterator[bytes]) -> bytes:
        """Write until all is written or the file is full. It returns the lines that did not fit."""
        size = start or 0
        try:
            while lines:
                count = len(lines) if start is None else self._fitting(lines, size)
                if not count:
                    break
                unwritten = memoryview(lines)[:count]
                while unwritten:
                    written = file.write(unwritten)
                    unwritten = unwritten[written:]
                size += count
                lines = lines[count:] or next(rest, b"")
        except Exception:
            if start is not None:
                with contextlib.suppress(OSError):  # the next writer mends it
                    file.truncate(start)
            raise
        self._clean_size = size
        return lines

    def _rotate(self) -> None:
        if sys.platform == "win32":  # it renames no open file
            self._close()
        path = self._path_now()
        try:
            number = self._next_part(path)
            plain, _ = parts.forms_of(path, number)
            os.rename(path, plain)
            self.last_part = number
            if self._backups is not None:
                _delete_parts(path, up_to=number - self._backups)
        except OSError as error:  # as on Windows, while a reader has the file open
            self._next_rotation = Deadline(_ROTATION_RETRY)
            warn_once((LogFile, self._path), f"{self._path} grows until it can be rotated: {error}")

    def _next_part(self, path: Path) -> int:
        """A long run's folder is large, and a tracked log has one writer, who lists it once."""
        following = self.last_part + 1
        if self.last_part and parts.is_tracked(path) and not parts.find_part(path, following):
            return following
        return max(parts.parts_of(path), default=0) + 1


def _delete_parts(log: Path, up_to: int) -> None:
    for number in parts.parts_of(log):
        if number <= up_to:
            for path in parts.forms_of(log, number):
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def _exclusively(file: FileIO, path: Path) -> Iterator[None]:
    try:
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        warn_once(path, f"{path} cannot be locked, so give it one writer: {error}")
    try:
        yield
    finally:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


def _unfinished_line(file: FileIO, size: int) -> bytes:
    """Whatever follows the last newline."""
    chunks = []
    end = size
    length = 1  # the last byte is nearly always a newline
    while end:
        start = file.seek(max(end - length, 0))
        _, newline, after = file.read(end - start).rpartition(b"\n")
        chunks.append(after)
        if newline:
            break
        end = start
        length = _CHUNK_BYTES
    return b"".join(reversed(chunks))


def _is_torn(line: bytes) -> bool:
    """Whether it is the beginning of one of our lines, and not all of it."""
    try:
        json.loads(line)
    except ValueError:
        # A power cut can leave zeros where the last write should be.
        written, _, _ = line.partition(b"\0")
        return LINE_START.startswith(written[: len(LINE_START)])
    return False


def _reset_in_child() -> None:
    for file in _files:
        file.reopen()


after_fork(Layer.EVENTS, _reset_in_child)
