"""The logs that some paths stand for, and what is wrong with each."""

import contextlib
import copy
import functools
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asyncmon._events.event import Event
from asyncmon._events.names import RUN_START
from asyncmon._log import other_formats
from asyncmon._log.decoder import NewerFormatError
from asyncmon._log.format import typed
from asyncmon._log.lines import FileAndLine, LogLines
from asyncmon._log.parts import Listing, logs_with
from asyncmon._log.reader import ParsedLine, is_torn, parse_lines
from asyncmon._text.values import counted, cut_to

_LONGEST_REASON = 120


class Source:
    """A path that the user gave. A pipe is copied to a file, as a log may be read twice."""

    def __init__(self, path: Path) -> None:
        self.given = path
        self.is_folder = path.is_dir()
        self.is_pipe = path.exists() and not (self.is_folder or path.is_file())
        self._path = path.absolute()
        self._is_copied = False
        self._unlisted: list[OSError] = []  # of it or of folders in it, at the latest look

    def logs(self, listing_of: Callable[[Path], Listing]) -> dict[Path, Path]:
        """Where each of its logs is, and what to call it. A folder may hold folders of runs.

        Raises `OSError` if it finds none, and a folder cannot be listed.
        """
        if self.is_pipe and not self._is_copied:
            self._copy()
        if not self.is_folder:
            return {self._path: self.given}
        self._unlisted = []
        found = self._logs_in(self._path, listing_of)
        if not (found or self._unlisted):
            for inner in sorted(self._path.glob("*/")):
                found += self._logs_in(inner, listing_of)
        if self._unlisted and not found:
            raise self._unlisted[0]
        return {log: self._name_of(log) for log in found}

    def notes(self) -> list[str]:
        return [
            f"Left out {error.filename}, which cannot be listed ({error.strerror})."
            for error in self._unlisted
        ]

    def other_format(self) -> str | None:
        """For a folder with no log: a file of metrics that is there, and what it is."""
        globs = (f"{depth}{name}" for depth in ("", "*/") for name in other_formats.GLOBS)
        for file in (file for glob in globs for file in sorted(self._path.glob(glob))):
            if known := other_formats.format_of(file):
                return f"{file.relative_to(self._path)} is none, as {known}"
        return None

    def _logs_in(self, folder: Path, listing_of: Callable[[Path], Listing]) -> list[Path]:
        listing = listing_of(folder)
        if error := listing.error:
            self._unlisted.append(OSError(error.errno, error.strerror, str(self._name_of(folder))))
        return listing.logs()

    def _name_of(self, path: Path) -> Path:
        return self.given / path.relative_to(self._path)

    def _copy(self) -> None:
        descriptor, name = tempfile.mkstemp(prefix="asyncmon-")
        weakref.finalize(self, Path(name).unlink, missing_ok=True)
        with open(descriptor, "wb") as copy, open(self._path, "rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        self._path = Path(name)
        self._is_copied = True


class FoundLog(NamedTuple):
    path: Path
    name: Path
    source: Source
    listing: Listing
    """Of its folder."""


def logs_of(sources: Sequence[Source]) -> Iterator[FoundLog]:
    """A log comes once, however often it and its parts are named, as by `run.jsonl*`."""
    listing_of = functools.cache(Listing)
    found: dict[Path, FoundLog] = {}
    for source in sources:
        for path, name in source.logs(listing_of).items():
            found.setdefault(path.resolve(), FoundLog(path, name, source, listing_of(path.parent)))
    for real, log in found.items():
        is_part_of_another = any(whole in found for whole in logs_with(real))
        if not is_part_of_another:
            yield log


class Log:
    """A log that is being read. Raises `OSError` if there is none."""

    def __init__(self, found: FoundLog) -> None:
        self.name = str(found.name)
        self.source = found.source
        self._path = found.path
        try:
            self.lines = LogLines(found.path, name=self.name, listing=found.listing)
        except OSError as error:
            raise type(error)(error.errno, error.strerror, self.name) from None
        self.good = 0
        self.bad = 0
        """How many lines could be read, and how many could not."""
        self.is_foreign = False
        """Whether it has turned out to be no log at all."""
        self.first_bad = ""
        """Where its first bad line is, and what is wrong with it."""
        self._first_bad_place: FileAndLine | None = None
        self._torn: list[str] = []

    def first_attempt(self) -> tuple[str, int] | None:
        """The run and the attempt that its first line names."""
        first = next(iter(self.opening(1)), None)
        if not isinstance(first, Event) or first.name != RUN_START:
            return None
        run_id = typed(first.data, "run_id", str)
        if run_id is None:
            return None
        return run_id, typed(first.data, "attempt", int) or 1

    def opening(self, count: int) -> list[ParsedLine]:
        """Its first lines. Call it before `lines` is read, which stays where it is."""
        found: list[bytes] = []
        with (
            contextlib.suppress(OSError, ValueError),
            contextlib.closing(copy.deepcopy(self.lines)) as lines,
        ):
            for _, batch in lines.read():
                found += batch
                if len(found) >= count:
                    break
        return parse_lines(found[:count])

    def skip_bad(self, records: list[ParsedLine], lines: list[bytes], first: FileAndLine) -> None:
        """Take those that are blank or bad out of lines that were counted as good."""
        file, first_number = first
        for index, record in enumerate(records):
            if record is None:
                self.good -= 1
            elif isinstance(record, ValueError):
                self.good -= 1
                self._skip((file, first_number + index), lines[index], record)

    def _skip(self, place: FileAndLine, line: bytes, error: ValueError) -> None:
        """Note a bad line. Raises `ValueError` if it is of a newer format."""
        file, number = place
        where = f"{file}:{number}"
        if isinstance(error, NewerFormatError):
            raise ValueError(f"{where}: {error}") from None
        if is_torn(line, error):
            self._torn.append(f"{where}: the last line is cut short.")
            return
        self.bad += 1
        if self._is_first_bad(file, number):
            reason = cut_to(str(error), _LONGEST_REASON)
            self._first_bad_place = place
            self.first_bad = f"{where}: {reason}"

    def _is_first_bad(self, file: str, number: int) -> bool:
        """Whether none is known before it. Damage to a window shows only after later lines."""
        if self._first_bad_place is None:
            return True
        first_file, first_number = self._first_bad_place
        return file == first_file and number < first_number

    def skip_damaged(self, place: FileAndLine, error: ValueError) -> None:
        """Note a window whose damage has shown only as it was merged."""
        self.good -= 1
        self._skip(place, b"", ValueError(f"it is a damaged window: {error}"))

    @property
    def why_no_log(self) -> str:
        return other_formats.format_of(self._path) or self.first_bad

    def foreign_error(self) -> ValueError:
        return ValueError(
            f"{self.name} is no JSON log from asyncmon or structlog ({self.why_no_log})"
        )

    @property
    def cut(self) -> list[str]:
        """A sentence on each of its files that ends too soon."""
        return [*self.lines.cut, *self._torn]

    def notes(self) -> list[str]:
        if self.is_foreign:
            return [f"Left out {self.name}, which is no log ({self.why_no_log})."]
        notes = []
        if not self.good:
            notes.append(f"{self.name} has no events.")
        if self.bad:
            notes.append(f"Skipped {counted(self.bad, 'bad line')}, first {self.first_bad}")
        if missed := self.lines.missed:
            notes.append(f"{self.name}: {counted(missed, 'rotated file')} went missing.")
        if self.lines.unlisted:
            notes.append(self.lines.unlisted)
        return notes + self.cut[:3]
