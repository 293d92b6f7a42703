"""The files of a log: the one that is written to, and the numbered parts that it has finished.

A part keeps its number and its lines for good, but may be compressed at any moment, which adds
".gz" to its name. So parts are known by number, and looked for in the order of `forms_of`.
"""

import contextlib
import gzip
import os
import re
from collections import defaultdict
from pathlib import Path

_LOG_SUFFIXES = (".jsonl", ".jsonl.gz")
# The zero keeps out a user's own copies with a date, which `backups` must not delete.
_PART_SUFFIX = re.compile(r"\.(?P<number>0\d{5,})(\.gz)?$")
_TRACKED = re.compile(r"attempt\d+-(pid|rank|slot)\d+-\w{6}\.jsonl(\.gz)?")

_LEVEL = 1  # the fastest; the usual one takes five times as long, to save 3%
_USUAL_SHRINKING = 9

DEFAULT_RUNS = Path("runs")
"""Where the command line puts runs, and looks for them."""


class Listing:
    """A folder's files at one moment. Many logs can share it, where each would list them all.

    A folder that is gone or cannot be listed has none.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: set[str] = set()
        self._numbers: dict[str, set[int]] = defaultdict(set)  # by `_stem`
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if suffix := _PART_SUFFIX.search(name):
                    self._numbers[name[: suffix.start()]].add(int(suffix["number"]))
                else:
                    self._names.add(name)

    def logs(self) -> list[Path]:
        """Each once, also one of which only parts are there."""
        names = self._names - {f"{name}.gz" for name in self._names}  # while gzip is at work
        names |= {stem for stem in self._numbers if f"{stem}.gz" not in names}
        visible = [name for name in names if not name.startswith(".")]
        return [self._folder / name for name in sorted(visible) if name.endswith(_LOG_SUFFIXES)]

    def parts_of(self, log: Path) -> list[int]:
        """Their numbers, oldest first."""
        return sorted(self._numbers.get(_stem(log), ()))


def parts_of(log: Path) -> list[int]:
    """`Listing.parts_of`, for one log, as it is now."""
    return Listing(log.parent).parts_of(log)


def is_tracked(log: Path) -> bool:
    """Whether `track` has named it."""
    return _TRACKED.fullmatch(log.name) is not None


def logs_with(part: Path) -> list[Path]:
    """The paths that its log may have. Empty if it is no part."""
    stem, found = _PART_SUFFIX.subn("", part.name)
    return [part.parent / stem, part.parent / f"{stem}.gz"] if found else []


def forms_of(log: Path, number: int) -> tuple[Path, Path]:
    """A part's plain and compressed path. While gzip is at work, the first is the whole one."""
    plain = f"{_stem(log)}.0{number:05d}"
    return log.with_name(plain), log.with_name(f"{plain}.gz")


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
    """About how much there is to read in it."""
    return status.st_size * (_USUAL_SHRINKING if file.suffix == ".gz" else 1)


def compress(log: Path, number: int) -> bool:
    """Gzip a part. False if there is no plain one. After an `OSError` it is still whole.

    Wherever a kill lands, just one visible file has its lines, so `zcat -f` counts none twice
    either. For that it is compressed under its plain name first. Readers go by the content.
    """
    plain, compressed = forms_of(log, number)
    if not plain.exists():
        return False
    text = plain.read_bytes()  # in one go, as each piece would wait for the GIL anew
    if not text.startswith(b"\x1f\x8b"):
        draft = log.with_name(f".{log.name}.compressing")
        try:
            _write_durably(draft, gzip.compress(text, _LEVEL, mtime=0))
            draft.replace(plain)
        finally:
            draft.unlink(missing_ok=True)
    plain.replace(compressed)
    return True


def _write_durably(path: Path, data: bytes) -> None:
    """Or a power cut could take old lines, whose plain form has just been replaced."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _stem(log: Path) -> str:
    """Its parts keep their names if the user compresses the last file."""
    return log.name.removesuffix(".gz")
