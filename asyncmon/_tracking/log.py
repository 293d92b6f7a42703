"""One process's log in a run's folder. It opens with the start event, and closes with the end."""

import contextlib
import copy
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncmon._bus import core_of
from asyncmon._events.delivery.batch import takes_batches
from asyncmon._events.delivery.mailbox import DEFAULT_CAPACITY
from asyncmon._events.delivery.target import stopping
from asyncmon._events.delivery.threaded import ThreadTarget
from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._events.names import RUN_END, RUN_START, STACKS_EVENT
from asyncmon._events.secrets import mask
from asyncmon._log.parts import PARTS_BEFORE, parts_before, parts_of, tracked_name
from asyncmon._log.writer import JsonlSink
from asyncmon._probes import stacks
from asyncmon._runtime import clock
from asyncmon._runtime.endings import Outcome
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.warn import warn
from asyncmon._tracking import failure
from asyncmon._tracking.clearing import wait_until_cleared

PART_BYTES = 16 * 2**20
"""A log of this size is finished as a part, and compressed."""

_IDS = {"run_id", "job", "experiment", "launch"}


def log_name(who: dict[str, Any], slot: int | None) -> str:
    if slot is not None:
        return tracked_name(who["attempt"], "slot", slot, who["run_id"])
    if who["rank"] is None:
        return tracked_name(who["attempt"], "pid", who["pid"], uuid.uuid4().hex)
    return tracked_name(who["attempt"], "rank", who["rank"], uuid.uuid4().hex)


class _LogTarget(ThreadTarget):
    _calls_host = False  # so under gevent it goes on while a greenlet blocks the others


class ProcessLog(JsonlSink):
    """Writes the default bus's events to one file, from `begin` on.

    `before_writing` is called if events come before that, and may call it.
    """

    match = (*JsonlSink.match, STACKS_EVENT)
    _moves_with_folder = True

    def __init__(self, before_writing: Callable[[], object] = lambda: None) -> None:
        self._before_writing = before_writing
        self._path: Path | None = None
        self._who: dict[str, Any] = {}
        self._core = core_of(None)
        self._began = clock.now_ns()
        self._is_listening = False
        self._size_before = 0  # of its file, which other processes may have used
        self._is_open = False
        self._has_start = False
        self._start: Event | None = None
        self._compressing = JobQueue()  # apart, so that no event waits for a slow `fsync`
        self.has_ended = False
        counts = self._core.new_counts("handler ProcessLog")
        patterns = Patterns(self.match)
        self.target = _LogTarget(self, patterns, counts, DEFAULT_CAPACITY, "drop_oldest")

    @property
    def has_begun(self) -> bool:
        """Whether it has its start event. Ctrl-C or a full disk may have cut `begin` short."""
        if not self._has_start and (path := self.path()) is not None:
            self._has_start = _size_of(path) not in (0, self._size_before)
        return self._has_start

    def path(self) -> Path | None:
        """Where it is now. None until it is opened."""
        if self._path is None or not self._is_open:
            return self._path
        return self._file.folder_now() / self._path.name

    def begin(
        self, path: Path, who: dict[str, Any], details: dict[str, Any], is_slot: bool = False
    ) -> Event:
        """Write the start event on this thread, and return it. Raises `OSError` if it cannot.

        `who` has the fields that name the process.
        """
        self._size_before = _size_of(path)
        self._who = who
        self._path = path
        super().__init__(path)
        self._is_open = True
        parts_to_tell = self._go_on_with_parts(path) if is_slot else 0
        self._began = clock.now_ns()
        start = self._event(RUN_START, {"name": None, **who, **details})
        super().handle_batch([_with_parts(start, parts_to_tell) if parts_to_tell else start])
        self._has_start = True
        self._start = start
        return start

    def listen(self) -> None:
        if not self._is_listening:
            self.target.start()
            self._core.add_target(self.target)
            self._is_listening = True

    def listen_as_copy(self) -> None:
        """In a child: like a handler that came with a fork, it gets nothing that the parent does.

        Its thread starts with its first event.
        """
        self.target.is_inherited = True
        self._core.add_target(self.target)
        self._is_listening = True

    def add(self, event: Event) -> None:
        """Log it here alone, behind all that has come so far."""
        self.target.accept(event)

    def leave_to_parent(self) -> None:
        self._core.remove_target(self.target)

    def finish(self, patience: float) -> None:
        """Take no more events. Those that a hung disk holds up are written if it returns."""
        deadline = clock.Deadline(patience)
        target = self.target
        target.stop()
        if not stopping.wait(target.is_idle, patience):
            warn(
                f"{target.counts.statistics().pending} events have not reached {self._name()}, as "
                "its disk does not answer; they are written if it does before the process ends"
            )
        elif not target.finished:  # in a forked child that never used it
            self._core.remove_target(target)
        self._compressing.wait(deadline.left)  # or else that part stays plain
        target.counts.report_totals()

    def close(self) -> None:
        self._core.remove_target(self.target)
        if self._is_open:
            super().close()

    def end_event(self, outcome: Outcome, thread_id: int) -> Event:
        """The event that tells of this end. For a termination, it says where that thread is."""
        fields = {key: self._who[key] for key in ("run_id", "attempt", "host", "pid", "rank")}
        fields["duration"] = (clock.now_ns() - self._began) / 1e9
        if (start_up := self._core.start_up_from(self._began)) is not None:
            fields["start_up"] = start_up
        fields["status"] = outcome.status
        if outcome.error is not None:
            fields |= failure.fields_of(outcome.error)
        elif outcome.status == "terminated":
            fields |= _termination(outcome, thread_id)
        return self._event(RUN_END, fields)

    @takes_batches
    def handle_batch(self, events: list[Event]) -> None:
        if not self._has_start:
            self._before_writing()
        if self.has_ended or not self.has_begun:  # other threads go on while the process ends
            return
        for index, event in enumerate(events):
            if isinstance(event, Event) and event.name == RUN_END:
                self.has_ended = True
                events = events[: index + 1]
                break
        if self._file.is_deleted():
            self._file.begin_anew(wait_until_cleared)
        is_gone = self._is_gone()
        if self._file.size() >= PART_BYTES and not is_gone:
            self._file.begin_part()  # before the batch, so the end event is in the last file
            self._compressing.post(self._file.compress_parts)
        self._write(events, self._opening(is_gone))

    def _go_on_with_parts(self, path: Path) -> int:
        """Number on from its earlier users' parts. Return their count, if the file lacks that."""
        with path.open("rb") as file:
            first_line = file.readline()
        if first_line.endswith(b"\n"):  # it knows of deleted parts too
            self._file.last_part = parts_before(first_line)
            return 0
        with contextlib.suppress(OSError):  # the last user may have been killed as it rotated
            self._file.last_part = max(parts_of(path), default=0)
        return self._file.last_part

    def _opening(self, is_gone: bool) -> list[Event]:
        """The start event, if the next batch begins a file."""
        if self._start is None:
            return []
        if is_gone:  # the program has cleared the folder
            self._file.last_part = 0
            return [self._start]
        if self._file.size():
            return []
        return [_with_parts(self._start, self._file.last_part)]

    def _is_gone(self) -> bool:
        """Where it has moved to takes longer to find, so that is asked second."""
        if self._path is None or self._path.exists():
            return False
        path = self.path()
        return path is not None and not path.exists() and not self._file.has_parts()

    def _name(self) -> str:
        return "the log" if self._path is None else self._path.name

    def _event(self, name: str, data: dict[str, Any]) -> Event:
        event = self._core.own_event(name, data)
        for key in data.keys() & _IDS:  # redacted, all runs would be one
            event.data[key] = data[key]
        return event


def _with_parts(start: Event, parts: int) -> Event:
    """So that a log whose older parts are deleted still belongs to its run, and tells of them."""
    event = copy.copy(start)
    event.data = start.data | {PARTS_BEFORE: parts}
    return event


def _size_of(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0


def _termination(outcome: Outcome, thread_id: int) -> dict[str, Any]:
    stack = stacks.snapshot(stacks.thread_frames(thread_id))
    cause = {"signal": outcome.signal} if outcome.signal else {"program": outcome.program}
    text = stacks.describe(stack)["stack"]
    place = failure.place_of(stacks.users_line(stack))
    return cause | place | {"traceback": mask(text)[-failure.LONGEST_TEXT :]}
