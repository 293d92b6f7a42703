"""Which run and attempt a process belongs to. All processes of a job come to the same answer.

Ranks that share a store agree through it, so their folders may differ. Other processes agree
through the folder: they join its last attempt if that is still going on.
"""

import contextlib
import os
import socket
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil

from asyncmon._events.event import Event
from asyncmon._log.lines import LogLines
from asyncmon._log.reader import parse_event
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.warn import warn
from asyncmon.runs._contents import END_EVENT, START_EVENT
from asyncmon.runs._incidents import typed
from asyncmon.runs._logs import Source
from asyncmon.runs._track_job import Job

_PATIENCE = 5.0  # seconds that a process waits for the others
_ID_FILE = ".run-id"
_POLL = 0.02
_CLOCK_SLACK = 2.0  # seconds; the system knows only roughly when a process was created
_TAIL = 2**16  # bytes, in which to look for the end event


class Attempt(NamedTuple):
    run_id: str
    number: int


class _Started(NamedTuple):
    """A process that has a log in the folder."""

    log: Path
    attempt: Attempt
    event: Event


def find_attempt(folder: Path, job: Job) -> Attempt:
    last = _last_attempt(folder)
    following = last[0].attempt._replace(number=last[0].attempt.number + 1) if last else None
    if job.store is not None:
        try:
            return _agree(job, following)
        except RuntimeError as error:
            warn(f"rank {job.rank} lost the job's store: {str(error).splitlines()[0]}")
    if following is None:
        return Attempt(_first_id(folder), 1)
    return last[0].attempt if _may_join(last, job) else following


def others_are_running(folder: Path) -> bool:
    """Whether a process of the last attempt, on this host, has yet to log its end."""
    return any(map(_is_running, _last_attempt(folder)))


def remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if set(os.listdir(folder)) <= {_ID_FILE}:
            (folder / _ID_FILE).unlink(missing_ok=True)
            folder.rmdir()


def _last_attempt(folder: Path) -> list[_Started]:
    """Its processes. Of several runs in one folder, the one that was started last counts."""
    found = []
    for log in Source(folder).logs():
        event = _first_event(log) if log.parent == folder else None
        if event and event.name == START_EVENT and (run_id := typed(event.data, "run_id", str)):
            number = typed(event.data, "attempt", int) or 1
            found.append(_Started(log, Attempt(run_id, number), event))
    if not found:
        return []
    run_id = max(found, key=lambda each: each.event.time_ns).attempt.run_id
    last = max(each.attempt for each in found if each.attempt.run_id == run_id)
    return [each for each in found if each.attempt == last]


def _first_event(log: Path) -> Event | None:
    with contextlib.suppress(OSError, ValueError), contextlib.closing(LogLines(log)) as lines:
        for _, batch in lines.read():
            return parse_event(batch[0]) if batch else None
    return None


def _agree(job: Job, following: Attempt | None) -> Attempt:
    """The first proposal wins. A rank with an empty folder lets the others go first."""
    store = job.store
    if following is None:
        store.add("empty", 1)
        deadline = Deadline(_PATIENCE)
        while not store.check(["attempt"]) and store.add("empty", 0) < job.world_size:
            if not deadline.left:
                break
            time.sleep(_POLL)
    run_id, number = following or Attempt(uuid.uuid4().hex, 1)
    agreed = store.compare_set("attempt", "", f"{number} {run_id}").decode().split(" ", 1)
    return Attempt(agreed[1], int(agreed[0]))


def _first_id(folder: Path) -> str:
    """Processes that start together find no log yet, so the first of them leaves the id."""
    path, run_id = folder / _ID_FILE, uuid.uuid4().hex
    with contextlib.suppress(FileExistsError), path.open("x") as file:
        file.write(run_id)
    deadline = Deadline(_PATIENCE)
    while not (written := path.read_text().strip()) and deadline.left:
        time.sleep(_POLL)
    return written or run_id


def _may_join(last: list[_Started], job: Job) -> bool:
    host, me = socket.gethostname(), psutil.Process()
    for each in last:
        data = each.event.data
        is_me = data.get("host") == host and data.get("pid") == me.pid
        if is_me or (job.rank is not None and data.get("rank") == job.rank):
            return False
    if any(map(_is_running, last)):
        return True
    # A rank may be late, or on another host.
    since = me.create_time() - _CLOCK_SLACK
    return job.rank is not None and any(
        each.event.data.get("world_size") == job.world_size and each.log.stat().st_mtime > since
        for each in last
    )


def _is_running(started: _Started) -> bool:
    if started.event.data.get("host") != socket.gethostname():
        return False
    try:
        process = psutil.Process(typed(started.event.data, "pid", int) or 0)
        is_same = process.create_time() < started.event.time_ns / 1e9 + _CLOCK_SLACK
        return is_same and process.status() != psutil.STATUS_ZOMBIE and not _has_ended(started.log)
    except (OSError, ValueError, psutil.Error):
        return False


def _has_ended(log: Path) -> bool:
    with log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
        lines = file.read().splitlines()
    for line in reversed(lines):
        with contextlib.suppress(ValueError):
            if END_EVENT.encode() in line and (event := parse_event(line)):
                return event.name == END_EVENT
    return False
