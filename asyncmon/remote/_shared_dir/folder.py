"""The folder in which a service's processes add up their samples.

A process drops each frame of new samples there as a file. Whoever holds the folder's lock adds
those to the one file of totals, and deletes them. So the folder keeps nothing of a dead process.

Invariants:
- Every file appears whole, by a rename. The totals only grow, and a scrape shows no sample that is
  not in them, so no scrape shows less than an earlier one.
- The totals name the files that were last added, so a kill before those are deleted doubles none.
- A process keeps its file of levels (gauges, and blocks in flight) locked for as long as it lives.
"""

import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import msgspec

from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.warn import warn_once
from asyncmon.remote._frame import Frame, Header, decode, encode
from asyncmon.remote._table import Table, merge, to_table

T = TypeVar("T")

_TOTALS = "asyncmon.totals"
_NAME = re.compile(r"asyncmon\.[0-9a-f]{16}\.(?P<kind>samples|levels|pipe|partial)")
_ABANDONED_AFTER = 10  # seconds, for a file whose writer was killed before the rename
_LOCK_POLL = 0.002


class _StoredTotals(msgspec.Struct):
    last_added: list[str]  # the names of files
    frame: bytes


class _Listed(NamedTuple):
    name: str
    written: float  # in seconds since the Unix epoch


def new_name(kind: str) -> str:
    return f"asyncmon.{os.urandom(8).hex()}.{kind}"


class SharedDir:
    """The folder, opened for one `with` block. It is checked each time, as it may be replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> Self:
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        self._fd = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        status = os.fstat(self._fd)
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            os.close(self._fd)
            raise PermissionError(
                f"other users can write to shared_dir={str(self._path)!r}; name a folder that "
                "does not exist yet, such as one inside it, or one of your own with mode 700"
            )
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self._fd)

    def put(self, name: str, content: bytes) -> None:
        os.close(self.put_locked(name, content))

    def put_locked(self, name: str, content: bytes) -> int:
        """Write a file, which stays locked until the descriptor that is returned is closed."""
        partial = new_name("partial")
        fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._fd)
        try:
            _try_lock(fd)
            with open(fd, "wb", closefd=False) as file:
                file.write(content)
            os.replace(partial, name, src_dir_fd=self._fd, dst_dir_fd=self._fd)
        except BaseException:
            os.close(fd)
            self._delete(partial)
            raise
        return fd

    def put_pipe(self, name: str) -> int:
        """Make a named pipe, which has a reader by the time that it has its name."""
        partial = new_name("partial")
        os.mkfifo(partial, 0o600, dir_fd=self._fd)
        try:
            fd = self._open(partial, os.O_RDWR | os.O_NONBLOCK)
            os.replace(partial, name, src_dir_fd=self._fd, dst_dir_fd=self._fd)
        finally:
            self._delete(partial)
        return fd

    @contextlib.contextmanager
    def open_pipes(self, but: str | None = None) -> Iterator[list[int]]:
        """Those of the live processes, for writing. It deletes those of the dead."""
        with contextlib.ExitStack() as opened:
            pipes = []
            for name in {file.name for file in self._files("pipe")} - {but or ""}:
                try:
                    pipes.append(self._open(name, os.O_WRONLY | os.O_NONBLOCK))
                    opened.callback(os.close, pipes[-1])
                except OSError as error:
                    if error.errno == errno.ENXIO:  # it has no reader
                        self._delete(name)
            yield pipes

    def count_waiting(self) -> int:
        """How many frames have not been added to the totals."""
        return sum(name.endswith(".samples") for name in os.listdir(self._fd))

    def add_up(self, patience: float) -> Table:
        """Add the waiting frames to the totals. Raises `TimeoutError` if it cannot get the lock."""
        with self._locked(patience):
            totals, last_added = self._read_totals()
            for name in last_added:
                self._delete(name)
            waiting = [file.name for file in self._files("samples")]
            if waiting:
                totals = merge([totals, *self._tables_in(waiting)])
                stored = _StoredTotals(waiting, encode(Frame(Header(), totals)))
                self.put(_TOTALS, msgspec.msgpack.encode(stored))
            for name in waiting + self._abandoned():
                self._delete(name)
            return totals

    def totals(self) -> Table:
        """The totals as they are stored, without the waiting frames."""
        totals, _ = self._read_totals()
        return totals

    def levels(self) -> list[Frame]:
        """The levels of the live processes. It deletes those of the dead."""
        names = sorted(file.name for file in self._files("levels"))
        frames = [self._levels_if_alive(name) for name in names]
        return [frame for frame in frames if frame]

    def _tables_in(self, names: list[str]) -> list[Table]:
        frames = [self._decoded(name, self._read(name), decode) for name in names]
        return [frame.table for frame in frames if frame]

    def _abandoned(self) -> list[str]:
        cutoff = time.time() - _ABANDONED_AFTER
        return [file.name for file in self._files("partial") if file.written < cutoff]

    def _levels_if_alive(self, name: str) -> Frame | None:
        with contextlib.suppress(FileNotFoundError), open(name, "rb", opener=self._open) as file:
            if not _try_lock(file.fileno(), shared=True):
                return self._decoded(name, file.read(), decode)
            # Either its owner is dead, or it has just put a newer file in this one's place.
            if os.fstat(file.fileno()).st_ino != os.stat(name, dir_fd=self._fd).st_ino:
                return self._levels_if_alive(name)
            self._delete(name)
        return None

    def _read_totals(self) -> tuple[Table, list[str]]:
        """The totals, and the names of the files that were last added to them."""
        try:
            found = self._decoded(_TOTALS, self._read(_TOTALS), _decode_totals)
        except FileNotFoundError:
            found = None
        return found or (to_table([]), [])

    def _decoded(self, name: str, content: bytes, decoder: Callable[[bytes], T]) -> T | None:
        try:
            return decoder(content)
        except (ValueError, msgspec.MsgspecError) as error:
            path = str(self._path / name)
            warn_once(
                (SharedDir, self._path, name == _TOTALS),
                f"{path!r} is damaged, so scrapes leave out what it held: {error}",
            )
            return None

    def _files(self, kind: str) -> list[_Listed]:
        """Our files of this kind, oldest first. Other programs' files are left alone."""
        is_of_kind = stat.S_ISFIFO if kind == "pipe" else stat.S_ISREG
        found = []
        with os.scandir(self._fd) as entries:
            for entry in entries:
                match = _NAME.fullmatch(entry.name)
                if match and match["kind"] == kind:
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        if is_of_kind(status.st_mode):
                            found.append(_Listed(entry.name, status.st_mtime))
        return sorted(found, key=lambda file: file.written)

    @contextlib.contextmanager
    def _locked(self, patience: float) -> Iterator[None]:
        import fcntl

        deadline = Deadline(patience)
        while not _try_lock(self._fd):
            if not deadline.left:
                raise TimeoutError(f"another process has kept it locked for {patience:g} s")
            time.sleep(_LOCK_POLL)
        try:
            yield
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # closing would not do if a fork has a copy

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, dir_fd=self._fd)

    def _read(self, name: str) -> bytes:
        with open(name, "rb", opener=self._open) as file:
            return file.read()

    def _delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._fd)


def _decode_totals(content: bytes) -> tuple[Table, list[str]]:
    stored = msgspec.msgpack.decode(content, type=_StoredTotals)
    last_added = [name for name in stored.last_added if _NAME.fullmatch(name)]
    return decode(stored.frame).table, last_added


def _try_lock(fd: int, shared: bool = False) -> bool:
    import fcntl  # Windows lacks it

    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
