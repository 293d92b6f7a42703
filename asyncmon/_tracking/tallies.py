"""The log of all the subprocesses that never import asyncmon, and only send where they compute."""

import contextlib
import functools
import linecache
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from _asyncmon_hook import tally
from asyncmon._bus import core_of
from asyncmon._probes import stacks
from asyncmon._probes.sampling import sampler, tables
from asyncmon._probes.sampling.accounts import Spent, Spot
from asyncmon._probes.sampling.recording import window_length_ns
from asyncmon._probes.sampling.stretches import Place
from asyncmon._probes.sampling.traces import Trace
from asyncmon._runtime import native
from asyncmon._runtime.endings import OK
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.periodic import Periodic
from asyncmon._tracking.log import ProcessLog, log_name
from asyncmon.remote._messages import with_length
from asyncmon.remote._workers.protocol import Greeting, ParentAddress

_PATIENCE = 0.5  # seconds; a signal may have stopped the thread that has the lock


class Tallies:
    """To a reader they are one child, with the pid 0."""

    def __init__(self, folder: Callable[[], Path], name: str, parent: dict[str, Any]) -> None:
        self._folder = folder
        self._name = name
        own = {"rank": None, "world_size": None, "parent": parent["pid"], "only_stacks": True}
        self._who = parent | own | {"pid": 0}
        self._lock = native.Lock()
        self._log: ProcessLog | None = None
        self._is_closed = False
        self._began_ns = _now_ns()
        self._times: Counter[tables.Kind] = Counter()  # of the open window
        self._first_ns = 0
        self._last_ns = 0
        self._flushes = Periodic(
            functools.partial(JobQueue().post, self.flush), self._next_flush_in
        )

    def take_in(self, message: bytes) -> None:
        first_ns, last_ns, sent = tally.unpack(message)
        # The parent may have rewritten a script since its last child ran that.
        for file in {code.co_filename for stack, _ in sent for code, _, _ in stack}:
            linecache.checkcache(file)
        times = tables.times_of(_spent(*stack) for stack in sent)
        if all(kind.end == "import" for kind in times):
            return
        with self._lock, contextlib.suppress(OSError):  # the run's own log tells of a full disk
            span_ns = max(last_ns, self._last_ns) - min(first_ns, self._first_ns)
            if span_ns > window_length_ns(last_ns - self._began_ns):
                self._log_window()
            self._first_ns = min(first_ns, self._first_ns) if self._times else first_ns
            self._last_ns = max(last_ns, self._last_ns) if self._times else last_ns
            self._times.update(times)
            self._flushes.start()

    def flush(self) -> None:
        if self._lock.acquire(timeout=_PATIENCE):
            try:
                with contextlib.suppress(OSError):
                    self._log_window()
            finally:
                self._lock.release()

    def close(self) -> None:
        if not self._lock.acquire(timeout=_PATIENCE):
            return
        try:
            with contextlib.suppress(OSError):
                self._log_window()
                if self._log is not None:
                    self._log.handle_batch([self._log.end_event(OK, 0)])
                    self._log.close()
        finally:
            self._is_closed = True
            self._lock.release()

    def _next_flush_in(self) -> float | None:
        """No later message may come, and this process may be killed."""
        return window_length_ns(_now_ns() - self._began_ns) / 1e9 if self._times else None

    def _log_window(self) -> None:
        times = self._times
        self._times = Counter()
        if not times or self._is_closed:
            return
        if self._log is None:
            log = ProcessLog()
            log.begin(self._folder() / log_name(self._who, None), self._who, {"name": self._name})
            self._log = log
        window = tables.window_of(times, (self._last_ns - self._first_ns) / 1e9)
        window.cpu = round(times.total() / 1e9, 3)
        event = sampler.event_of(window, core_of(None))
        event.time_ns = sampler.wall_ns() - (_now_ns() - self._last_ns)
        event.step = None
        self._log.handle_batch([event])


def mailbox_at(address: ParentAddress) -> str:
    greeting = Greeting(address.secret, pid=0, bus_token=None, has_tally=True)
    return tally.mailbox_for(address.name, with_length(msgspec.msgpack.encode(greeting)))


def _spent(stack: list[Any], nanoseconds: int) -> Spent:
    places = [Place(*place) for place in reversed(stack)]
    if places and places[0].code.co_filename == "<string>":  # it was started with `-c`
        places = list(map(_as_typed, places))
    trace = Trace(places)
    return Spent("running", "main thread", Spot(trace, None), nanoseconds)


def _as_typed(place: Place) -> Place:
    """Here, code of that name would count as generated."""
    if (place.code.co_filename, place.module) != ("<string>", "__main__"):
        return place
    return place._replace(code=place.code.replace(co_filename=stacks.TYPED_ELSEWHERE))


def _now_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)
