"""The logs that some paths stand for, and what is wrong with each."""

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from asyncmon._events.event import Event
from asyncmon._events.names import RUN_START
from asyncmon._log.decoder import NewerFormatError
from asyncmon._log.format import typed
from asyncmon._log.lines import ROTATED_SUFFIX, LogLines, logs_in
from asyncmon._log.reader import is_torn, parse_lines
from asyncmon._log.windows import WindowLine
from asyncmon._text.values import counted

_LONGEST_REASON = 120


class Source:
    """A path that the user gave. A pipe is copied to a file, as a log may be read twice."""

    def __init__(self, path: Path) -> None:
        self.given, self.is_folder = path, path.is_dir()
        self.is_pipe = path.exists() and not (self.is_folder or path.is_file())
        self._path = path.absolute()
        self._is_copied = False

    def logs(self) -> dict[Path, Path]:
        """Where each of its logs is, and what to call it. A folder may hold folders of runs."""
        if self.is_pipe and not self._is_copied:
            self._copy()
        if not self.is_folder:
            return {self._path: self.given}
        found = logs_in(self._path) or [
            log for inner in sorted(self._path.glob("*/")) for log in logs_in(inner)
        ]
        return {log: self.given / log.relative_to(self._path) for log in found}

    def _copy(self) -> None:
        descriptor, name = tempfile.mkstemp(prefix="asyncmon-")
        weakref.finalize(self, Path(name).unlink, missing_ok=True)
        with open(descriptor, "wb") as copy, open(self._path, "rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        self._path, self._is_copied = Path(name), True


def logs_of(sources: Sequence[Source]) -> Iterator[tuple[Path, Path, Source]]:
    """Each log once, however often it and its rotated files are named, as by `run.jsonl*`."""
    found: dict[Path, tuple[Path, Path, Source]] = {}
    for source in sources:
        for path, name in source.logs().items():
            found.setdefault(path.resolve(), (path, name, source))
    for real, log in found.items():
        whole = Path(ROTATED_SUFFIX.sub("", str(real)))
        if whole == real or whole not in found:
            yield log


class Log:
    """A log that is being read. Raises `OSError` if there is none."""

    def __init__(self, path: Path, name: Path, source: Source) -> None:
        self.name, self.source, self._path = str(name), source, path
        try:
            self.lines = LogLines(path, name=self.name)
        except OSError as error:
            raise type(error)(error.errno, error.strerror, self.name) from None
        self.good = self.bad = 0
        self.is_foreign = False
        self._first_bad: tuple[tuple[str, int], str] | None = None
        self._torn: list[str] = []

    def first_attempt(self) -> tuple[str, int] | None:
        """The run and the attempt that its first line names."""
        for first in self.opening(1):
            if isinstance(first, Event) and first.name == RUN_START:
                run_id = typed(first.data, "run_id", str)
                if run_id is not None:
                    return run_id, typed(first.data, "attempt", int) or 1
        return None

    def opening(self, count: int) -> list[WindowLine | Event | ValueError | None]:
        """Its first lines. `lines` stays where it is."""
        found: list[bytes] = []
        with (
            contextlib.suppress(OSError, ValueError),
            contextlib.closing(LogLines(self._path)) as lines,
        ):
            for _, batch in lines.read():
                found += batch
                if len(found) >= count:
                    break
        return parse_lines(found[:count])

    def skip(self, place: tuple[str, int], line: bytes, error: ValueError) -> None:
        """Note a bad line. Raises `ValueError` if it is of a newer format."""
        where = f"{place[0]}:{place[1]}"
        if isinstance(error, NewerFormatError):
            raise ValueError(f"{where}: {error}") from None
        if is_torn(line, error):
            self._torn.append(f"{where}: the last line is cut short.")
            return
        self.bad += 1
        first = self._first_bad
        if first is None or (place[0] == first[0][0] and place < first[0]):
            why = str(error)
            self._first_bad = place, why[:_LONGEST_REASON] + "..." * (len(why) > _LONGEST_REASON)

    def skip_damaged(self, place: tuple[str, int], error: ValueError) -> None:
        """For a line that was taken for good."""
        self.good -= 1
        self.skip(place, b"", ValueError(f"it is a damaged window: {error}"))

    @property
    def first_bad(self) -> str:
        return "{0[0]}:{0[1]}: {1}".format(*self._first_bad) if self._first_bad else ""

    @property
    def cut(self) -> list[str]:
        return [*self.lines.cut, *self._torn]

    def notes(self) -> list[str]:
        if self.is_foreign:
            return [f"Left out {self.name}, which is no log ({self.first_bad})."]
        notes = [] if self.good else [f"{self.name} has no events."]
        if self.bad:
            notes.append(f"Skipped {counted(self.bad, 'bad line')}, first {self.first_bad}")
        if missed := self.lines.missed:
            notes.append(f"{self.name}: {counted(missed, 'rotated file')} went missing.")
        return notes + self.cut[:3]
