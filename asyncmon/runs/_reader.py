"""The ways in: `load` for one run, and `RunReader` for several or for growing ones."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, Self

from asyncmon._runtime.checks import brief, check_int
from asyncmon._text.values import listed
from asyncmon.runs._read.logs import Source
from asyncmon.runs._read.reading import Reading
from asyncmon.runs._read.selection import Selection
from asyncmon.runs._run import Run

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_REREADING_SHARE = 0.2  # of the time, at most, while a followed run is resumed
_MOST_NAMED = 3


def load(path: Paths, *, attempt: int | None = None) -> Run:
    """Read a run's folder, a log, or a list of the logs of one run.

    With `attempt`, from 1, it is that attempt alone, with what later ones replaced. Bad lines are
    skipped, and told of in `Run.warnings`. Raises `OSError` for a path that cannot be read, and
    `ValueError` if it holds no log, several runs, or no such attempt.
    """
    with RunReader(path, attempt=attempt) as reader:
        return only_run(reader)


def only_run(reader: "RunReader") -> Run:
    """Read all, as `load` does."""
    for _ in reader.read():
        pass
    runs = reader.runs()
    if len(runs) > 1:
        found = "; ".join(f"{run.name!r} in {listed(run.logs)}" for run in runs[:_MOST_NAMED])
        if len(runs) > _MOST_NAMED:
            found += "; ..."
        raise ValueError(
            f"these logs hold {len(runs)} runs ({found}): name the logs of one, or get "
            "them all from RunReader or asyncmon report"
        )
    return runs[0]


class RunReader:
    """Reads folders and logs that may hold several runs, and may still be growing.

    It keeps the stats and events whose names `match` a glob, whose times lie from `since_ns` to
    `until_ns`, and whose steps lie within `steps`, a pair that includes both ends. `by` is the
    axis of trends. With `bands`, `Run.to_dict(charts=True)` has quantiles along them. `attempt` is
    as for `load`, and leaves out runs that lack it. Use it in a `with` block, which closes the
    files.
    """

    __module__ = "asyncmon.runs"
    _on_all_cores = False

    def __init__(
        self,
        paths: Paths,
        *,
        match: str | Iterable[str] = (),
        since_ns: float = -math.inf,
        until_ns: float = math.inf,
        steps: tuple[float, float] | None = None,
        by: Literal["step", "time"] = "step",
        bands: bool = False,
        attempt: int | None = None,
    ) -> None:
        if by not in ("step", "time"):
            raise ValueError(f"by must be 'step' or 'time', not {brief(by)}")
        globs = [match] if isinstance(match, str) else list(match)
        selection = Selection(globs, since_ns, until_ns, steps, by_step=by == "step", bands=bands)
        if attempt is not None:
            selection.attempt = check_int(attempt, "attempt", 1)
        self._reading = Reading([Source(path) for path in _checked(paths)], selection)
        self._next_reread = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._reading.close()

    def read(self, *, growing: bool = False) -> Iterator[float]:
        """Read the logs, and yield the share that is done after each batch of lines.

        With `growing`, call it again for what is new; a folder's files may come and go. Raises as
        `load` does.
        """
        for source in self._reading.sources:
            if growing and source.is_pipe:
                raise ValueError(
                    f"only a file can be followed, and {source.given} is none; save it to one"
                )
        yield from self._reading.read(growing, self._on_all_cores)
        if not growing:
            self._reading.check_not_empty()
            self._reading.check_attempt()
        if not self._reading.is_stale():
            return
        is_too_soon = growing and time.monotonic() < self._next_reread
        if not is_too_soon:
            yield from self._read_again(growing)

    def _read_again(self, growing: bool) -> Iterator[float]:
        """Replace the reading with one that knows where the attempts are cut."""
        began = time.monotonic()
        other = self._reading.again()
        try:
            yield from other.read(growing, self._on_all_cores)
            # A swap, so that whichever is not in use gets closed.
            other, self._reading = self._reading, other
        finally:
            other.close()
        seconds = time.monotonic() - began
        self._next_reread = began + seconds / _REREADING_SHARE

    def runs(self) -> list[Run]:
        """One for each run id, and one for all logs without run events. Good until more is read."""
        return [Run(contents, self._reading) for contents in self._reading.runs()]


class CommandsReader(RunReader):
    """It starts processes to read a large run, which a user's program would not expect."""

    _on_all_cores = True


def _checked(paths: Paths) -> list[Path]:
    is_one = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given = [paths] if is_one else list(paths)  # type: ignore[arg-type]
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise TypeError(f"path must be a folder, a log or a list of logs, not {brief(paths)}")
    return [Path(path).expanduser() for path in given]  # type: ignore[arg-type]
