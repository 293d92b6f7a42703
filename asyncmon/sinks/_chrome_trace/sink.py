"""Timed blocks as a trace in Chrome's JSON format, which Perfetto opens."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from typing import Any

from asyncmon._events.event import Event
from asyncmon._events.names import SPAN_EVENT
from asyncmon._log.text import encode_strictly, json_bytes, simplify
from asyncmon._metrics.timers.spans import ancestors_of
from asyncmon._runtime import clock, identity
from asyncmon._runtime.checks import StrPath, check_path
from asyncmon.sinks._chrome_trace.arrows import Arrow, Arrows, Placed
from asyncmon.sinks._chrome_trace.tracks import Tracks

_CLOSING = b"\n]}\n"
_DAY_NS = 86_400 * 10**9


class ChromeTraceSink:
    """Writes each timed block to `path` as a span, on the track of its task or thread.

    An arrow leads from a block to each task or thread that has blocks inside it.

    It replaces the file, which is whole JSON after every batch. A child process writes
    `<stem>.<pid><suffix>` beside it.
    """

    __module__ = "asyncmon.sinks"

    threaded = True
    match = SPAN_EVENT

    def __init__(self, path: StrPath) -> None:
        self._given_path = check_path(path).absolute()
        self._path = self._given_path  # of this process's file
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Times are microseconds in a float, which is too coarse to count from 1970. A round
        # origin is the same for all the processes of a run, so their traces line up.
        period = 30 * _DAY_NS
        self._origin_ns = (clock.wall_ns() - _DAY_NS) // period * period
        # A spawned worker runs the main script again, and must not replace its parent's file.
        self._pid: int | None = None
        if not identity.is_importing_parents_script():
            self._begin()

    def handle_batch(self, events: list[Event]) -> None:
        if self._pid != os.getpid():
            self._path = self._given_path.with_stem(f"{self._given_path.stem}.{os.getpid()}")
            self._begin()
        lines = []
        for event in events:
            if event.name == SPAN_EVENT:
                lines += [b",\n" + _json(record) for record in self._records(event)]
        self._append(b"".join(lines))

    def _begin(self) -> None:
        """Write this process's file anew, with no span in it."""
        process = _naming("process_name", multiprocessing.current_process().name, track=0)
        opening = b'{"baseTimeNanoseconds":%d,"traceEvents":[\n' % self._origin_ns + _json(process)
        self._path.write_bytes(opening + _CLOSING)
        self._end = len(opening)  # where the closing brackets are
        self._tracks = Tracks()
        self._arrows = Arrows()
        self._pid = os.getpid()

    def _append(self, records: bytes) -> None:
        try:
            self._write_at_end(records + _CLOSING)
        except OSError:
            self._tracks.forget()  # their names may have been in this batch
            with contextlib.suppress(OSError):
                self._write_at_end(_CLOSING)
            raise
        self._end += len(records)

    def _write_at_end(self, text: bytes) -> None:
        with open(self._path, "r+b") as file:
            file.seek(self._end)
            file.write(text)
            file.truncate()

    def _records(self, event: Event) -> Iterator[dict[str, Any]]:
        span = event.data
        duration = round(span["duration"] * 1e9)
        start = span["start_ns"] - self._origin_ns
        end = start + duration

        if span["task_id"] is None:
            owner = span["thread_id"]
            name = span["thread"] or f"thread {owner}"
        else:
            name = span["task"]
            owner = (span["task_id"], name)  # an id alone is reused
        track = self._tracks.place(owner, start, end)
        if not track.is_named:
            track.is_named = True
            yield _naming("thread_name", name, track.number)

        # A span from a log of an earlier release has no ids.
        span_id = span.get("span_id")
        parent_id = span.get("parent_id")
        around = ancestors_of(event)
        details = {
            "labels": span["labels"],
            "context": event.context,
            "error": span["error"],
            "parent": around[0].name if around else self._arrows.name_of(parent_id),
        }
        args = {key: value for key, value in details.items() if value}
        if event.step is not None:
            args["step"] = event.step
        yield {
            "ph": "X",
            "name": span["timer"],
            "cat": "asyncmon",
            "pid": self._pid,
            "tid": track.number,
            "ts": start / 1000,
            "dur": duration / 1000,
            "args": args,
        }

        placed = Placed(span["timer"], track.number, start, end)
        for arrow in self._arrows.add(span_id, parent_id, placed):
            yield from self._flow(arrow)

    def _flow(self, arrow: Arrow) -> Iterator[dict[str, Any]]:
        """An arrow's two ends. Each attaches to the span that is on its track at its time."""
        flow = {"name": "parent", "cat": "asyncmon", "id": hex(arrow.id), "pid": self._pid}
        yield flow | {"ph": "s", "tid": arrow.from_track, "ts": arrow.from_ns / 1000}
        yield flow | {"ph": "f", "bp": "e", "tid": arrow.to_track, "ts": arrow.to_ns / 1000}


def _naming(what: str, name: str, track: int) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": os.getpid(), "tid": track, "args": {"name": name}}


def _json(record: dict[str, Any]) -> bytes:
    try:
        return json_bytes(encode_strictly(record))
    except ValueError:
        return json_bytes(encode_strictly(simplify(record)))
