"""One process's part in a `shared_dir`: writing its samples there, and reading everyone's.

Invariant: all writes are jobs of one queue, so they never overlap, and a fork waits for them.
Samples that could not be written stay here, added up, until they can be.
"""

import contextlib
import functools
import os
from pathlib import Path
from typing import TypeVar

from asyncmon._core import Core
from asyncmon._events.names import LOSS_EVENTS
from asyncmon._metrics.increments import Increment
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate
from asyncmon._metrics.series.totals import Series
from asyncmon._runtime.checks import StrPath, check_path
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.descriptors import Descriptor
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.lifecycle import Layer, Phase, after_fork, at_exit
from asyncmon._runtime.periodic import Periodic
from asyncmon._runtime.warn import warn_once
from asyncmon._summary.summary import EMPTY
from asyncmon.remote._frame import Frame, Header, encode
from asyncmon.remote._outbox import before_sending_changes, blocks_in_flight, is_sent
from asyncmon.remote._shared_dir.folder import SharedDir, new_name
from asyncmon.remote._shared_dir.scrape_pipe import ScrapePipe, ring_all
from asyncmon.remote._shared_dir.totals import merge_totals
from asyncmon.remote._table import Table, merge, to_table

T = TypeVar("T")

INTERVAL = 1.0  # seconds between writes
_PATIENCE = 2.0  # seconds to wait for a write, or for another process's lock
_MAX_WAITING = 16  # frames in the folder, before a writer adds them up without a scrape

_sharings: dict[tuple[Core, Path], "Sharing"] = {}


class Sharing:
    """Writes one bus's samples and levels to one folder, every `INTERVAL` and at each scrape."""

    def __init__(self, core: Core, path: Path) -> None:
        self._core = core
        self._path = path
        self._increments = core.increments()
        self._jobs = JobQueue()
        self._writing = Periodic(self._request_write, lambda: INTERVAL)
        self._announced: set[SeriesInfo] = set()  # the series that need no empty row any more
        self._levels_file: Descriptor | None = None  # its lock shows that this process lives
        self._pipe: ScrapePipe | None = None
        self.is_inherited = False  # it came with a fork, and this process has not asked for it

    def start(self) -> None:
        """Begin to write, as a process that has written nothing. A forked child does so too."""
        self._hold_levels(None)  # or the parent would seem to live as long as this child
        self._hold_pipe(None)
        self._levels_name = new_name("levels")
        self._had_levels = False  # if so, their going must be written too
        self._unwritten: Table | None = None
        self._has_written = False
        self._writing.start()

    def write(self, timeout: float | None = _PATIENCE) -> None:
        self._jobs.post(self._write)
        self._jobs.wait(timeout)

    def listen(self) -> None:
        """From now on, write whenever another process is scraped."""
        self._jobs.post(self._open_pipe)
        self._jobs.wait(_PATIENCE)

    def set_aside(self) -> None:
        """Decide now which of the samples so far are shared, before an `Outbox` opens or closes."""
        self._jobs.post(self._gather)
        self._jobs.wait(_PATIENCE)

    def collect(self) -> list[Series]:
        """All processes' series, in the order in which their names first reached the folder.

        Raises `OSError` if the folder cannot be read, as one process's totals would mislead.
        """
        self._core.poll_gauges()
        self.write()
        with SharedDir(self._path) as folder:
            try:
                ring_all(folder, but=self._pipe)
                totals = folder.add_up(_PATIENCE)
            except OSError as error:
                self._report(error)
                totals = folder.totals()
            live = folder.levels()
        names = dict.fromkeys(info.name for info in totals.layout.series)
        places = {name: place for place, name in enumerate(names)}
        everything = merge_totals(totals, live)
        return sorted(everything, key=lambda series: places.get(series.name, len(places)))

    def _request_write(self) -> None:
        if not self._jobs.is_behind():
            self._jobs.post(self._write)

    def _is_worker(self) -> bool:
        """Whether its parent gets all its samples, and shares them."""
        return self._core.is_muted

    def _unsent(self, entries: list[tuple[SeriesInfo, T]]) -> list[tuple[SeriesInfo, T]]:
        """Leave out what an `Outbox` takes to the parent, which shares it. None takes losses."""
        if not self.is_inherited:
            return entries
        is_taken = functools.cache(functools.partial(is_sent, self._core))
        unsent = []
        for info, value in entries:
            if info.name in LOSS_EVENTS or not is_taken(info.name):
                unsent.append((info, value))
        return unsent

    def _gather(self) -> None:
        """Add the new samples to those that have yet to be written."""
        if self._is_worker():
            return
        news = self._unsent(self._increments.take() + self._new_series())
        if not news:
            return
        table = to_table(news)
        if self._unwritten:
            table = merge([self._unwritten, table])
        self._unwritten = table

    def _levels(self) -> Header:
        if self._is_worker():
            return Header()
        gauges = self._unsent(self._core.gauge_values())
        in_flight = self._unsent(blocks_in_flight(self._core))
        return Header(gauges=gauges, in_flight=in_flight)

    def _open_pipe(self) -> None:
        if self._pipe is not None and self._pipe.is_in_place():
            return
        # Without one, as where there are no named pipes, its samples are only a little late.
        with contextlib.suppress(OSError), SharedDir(self._path) as folder, folder.open_pipes():
            self._hold_pipe(ScrapePipe(folder, self.write))

    def _hold_pipe(self, pipe: ScrapePipe | None) -> None:
        if self._pipe is not None:
            self._pipe.close()
        self._pipe = pipe

    def _write(self) -> None:
        self._gather()
        levels = self._levels()
        has_levels = bool(levels.gauges or levels.in_flight or self._had_levels)
        if not (has_levels or self._unwritten):
            return
        try:
            with SharedDir(self._path) as folder:
                if self._unwritten:
                    folder.put(new_name("samples"), encode(Frame(Header(), self._unwritten)))
                    self._unwritten = None
                if has_levels:
                    self._put_levels(folder, levels)
                if not self._has_written or folder.count_waiting() >= _MAX_WAITING:
                    self._has_written = True
                    folder.levels()  # which clears up after the process that this one may replace
                    with contextlib.suppress(TimeoutError):  # another process is doing it
                        folder.add_up(patience=0)
        except OSError as error:
            self._report(error)
        if self._pipe is not None:
            self._open_pipe()

    def _put_levels(self, folder: SharedDir, levels: Header) -> None:
        rows = [(info, Aggregate(EMPTY)) for info, _ in [*levels.gauges, *levels.in_flight]]
        content = encode(Frame(levels, to_table(rows)))
        self._hold_levels(Descriptor(folder.put_locked(self._levels_name, content)))
        self._had_levels = bool(rows)

    def _hold_levels(self, locked: Descriptor | None) -> None:
        if self._levels_file is not None:
            self._levels_file.close()
        self._levels_file = locked

    def _new_series(self) -> list[Increment]:
        """An empty row for each, so that it shows before its first sample, as in `collect()`."""
        infos = self._core.settled_series()
        new = [info for info in infos if info not in self._announced]
        self._announced = set(infos)
        rows: list[Increment] = []
        for info in new:
            if info.kind == "gauge":  # the totals keep only its name: labels go with their process
                rows.append((SeriesInfo(info.name, kind="gauge"), Aggregate(EMPTY)))
            else:
                rows.append((info, Aggregate(EMPTY)))
        return rows

    def _report(self, error: OSError) -> None:
        warn_once(
            (Sharing, self._path, error.errno),
            f"scrapes fall behind, as shared_dir={str(self._path)!r} cannot be written: {error}",
        )


def share(core: Core, shared_dir: StrPath) -> Sharing:
    """Share this bus's samples for the rest of the process. Asking twice doubles nothing."""
    if os.name != "posix":
        raise NotImplementedError("shared_dir needs POSIX file locks; run one worker on Windows")
    path = check_path(shared_dir).resolve()
    with SharedDir(path):
        pass  # a folder that cannot serve is refused now, and not at a scrape
    new = Sharing(core, path)
    sharing = _sharings.setdefault((core, path), new)
    if sharing is new:
        sharing.start()
    sharing.is_inherited = False
    sharing.listen()
    return sharing


def _set_aside(core: Core) -> None:
    for (shared, _), sharing in list(_sharings.items()):
        if shared == core and sharing.is_inherited:
            sharing.set_aside()


def _write_last(deadline: Deadline) -> None:
    for sharing in list(_sharings.values()):
        sharing.write(deadline.left)


def _reset_in_child() -> None:
    for sharing in _sharings.values():
        sharing.is_inherited = True
        sharing.start()


before_sending_changes.append(_set_aside)
at_exit(Phase.RANKS, _write_last)  # after the samples of this process's own workers have come in
after_fork(Layer.FEATURES, _reset_in_child)
