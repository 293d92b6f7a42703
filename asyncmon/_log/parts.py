"""The files of a log: the one that is written to, and the numbered parts that it has finished.

A part keeps its number and its lines for good, but may be compressed at any moment, which adds
".gz" to its name. So parts are known by number, and looked for in the order of `forms_of`.
"""

import contextlib
import json
import os
import re
import stat
import sys
from collections import defaultdict
from pathlib import Path
from typing import Literal

_LOG_SUFFIXES = (".jsonl", ".jsonl.gz")
# The zero keeps out a user's own copies with a date, which `backups` must not delete.
_PART_SUFFIX = re.compile(r"\.(?P<number>0\d{5,})(\.gz)?$")
_TRACKED = re.compile(r"attempt\d+-(pid|rank|slot)\d+-\w{6}\.jsonl(\.gz)?")

GZIP_START = b"\x1f\x8b"
PARTS_BEFORE = "parts_before"
"""The key with which each later file of a tracked log repeats the start event."""

DEFAULT_RUNS = Path("runs")
"""Where the command line puts runs, and looks for them."""


class Listing:
    """A folder's files at one moment. Many logs can share it, where each would list them all.

    A folder that is gone has none. If it cannot be listed, `error` says why.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: set[str] = set()
        self._numbers: dict[str, set[int]] = defaultdict(set)  # by `_stem`
        self.error: OSError | None = None
        try:
            for name in os.listdir(folder):
                self._add(name)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self.error = error

    def logs(self) -> list[Path]:
        """Each once, also one of which only parts are there."""
        unfinished = {f"{name}.gz" for name in self._names}  # while gzip is at work
        names = self._names - unfinished
        for stem in self._numbers:
            if f"{stem}.gz" not in names:
                names.add(stem)
        return [self._folder / name for name in sorted(filter(_is_log, names))]

    def parts_of(self, log: Path) -> list[int]:
        """Their numbers, oldest first. Raises its `error`, as a guess could cost a part."""
        if self.error is not None:
            raise self.error
        return sorted(self._numbers.get(_stem(log), ()))

    def _add(self, name: str) -> None:
        if suffix := _PART_SUFFIX.search(name):
            self._numbers[name[: suffix.start()]].add(int(suffix["number"]))
        else:
            self._names.add(name)


def parts_of(log: Path) -> list[int]:
    """`Listing.parts_of`, for one log, as it is now."""
    return Listing(log.parent).parts_of(log)


def first_parts(log: Path) -> list[int]:
    """Those that can be found with no listing: from the first up to a gap."""
    count = 0
    while find_part(log, count + 1):
        count += 1
    return list(range(1, count + 1))


def tracked_name(attempt: int, kind: Literal["pid", "rank", "slot"], number: int, id: str) -> str:
    return f"attempt{attempt}-{kind}{number}-{id[:6]}.jsonl"


def is_tracked(log: Path) -> bool:
    """Whether it has a `tracked_name`."""
    return _TRACKED.fullmatch(log.name) is not None


def logs_with(part: Path) -> list[Path]:
    """The paths that its log may have. Empty if it is no part."""
    stem, found = _PART_SUFFIX.subn("", part.name)
    return [part.parent / stem, part.parent / f"{stem}.gz"] if found else []


def forms_of(log: Path, number: int) -> tuple[Path, Path]:
    """A part's plain and compressed path. While gzip is at work, the first is the whole one."""
    plain = f"{_stem(log)}.0{number:05d}"
    return log.with_name(plain), log.with_name(f"{plain}.gz")


def parts_before(first_line: bytes) -> int:
    """How many parts a file of a tracked log says that it follows."""
    with contextlib.suppress(ValueError, RecursionError, TypeError, LookupError):
        count = json.loads(first_line)[PARTS_BEFORE]
        if type(count) is int and 0 < count < sys.maxsize:
            return count
    return 0


def find_part(log: Path, number: int) -> tuple[Path, os.stat_result] | None:
    for path in forms_of(log, number):
        with contextlib.suppress(FileNotFoundError):
            return path, path.stat()
    return None


def written_at(log: Path) -> float | None:
    """In seconds since the Unix epoch. Just after a rotation, it has only parts."""
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileNotFoundError):
            return log.stat().st_mtime
        if found := find_part(log, max(parts_of(log), default=0)):
            return found[1].st_mtime
    return None


def text_bytes(file: Path, status: os.stat_result) -> int:
    """How much there is to read in it. gzip ends with that, as far as four bytes hold it."""
    if file.suffix == ".gz" and stat.S_ISREG(status.st_mode):
        with contextlib.suppress(OSError), file.open("rb") as compressed:
            compressed.seek(-4, os.SEEK_END)
            return max(int.from_bytes(compressed.read(), "little"), status.st_size)
    return status.st_size


def _is_log(name: str) -> bool:
    return name.endswith(_LOG_SUFFIXES) and not name.startswith(".")


def _stem(log: Path) -> str:
    """Its parts keep their names if the user compresses the last file."""
    return log.name.removesuffix(".gz")
