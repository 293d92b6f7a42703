"""From the timestamps of each call to summaries, in constant memory."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from asyncmon._metrics.summary import Summary
from asyncmon.bench._config import BenchmarkConfig

# A call is a row of four ints: when it was due, began and ended (in ns), and these flags.
WIDTH = 4
FAILED = 1
IDLE = 2  # Its caller was free before it was due, so it did not queue.

BATCH = 2048 * WIDTH
_EMPTY = Summary()


class Recorder:
    """One caller's calls. The caller adds rows without a lock; any thread may take them."""

    def __init__(
        self, sink: Callable[[list[int]], object], on_call: Callable[..., None] | None = None
    ) -> None:
        self._sink = sink
        self.on_call = on_call
        self.rows: list[int] = []
        self._taking = threading.RLock()
        self._calls_taken = 0
        self.free_ns = 0
        self.first_error: str | None = None
        self.gave_up = False

    def add(self, due: int, begin: int, end: int, flags: int = 0) -> None:
        if due > self.free_ns:
            flags |= IDLE
        self.free_ns = end
        row = (due or begin, begin, end, flags)
        self.rows.extend(row)
        if self.on_call:
            self.on_call(*row)
        if len(self.rows) >= BATCH:
            self.flush()

    def extend(self, rows: list[int]) -> None:
        """Add the rows that a recorder in another process made."""
        self.rows.extend(rows)
        if self.on_call:
            for first in range(0, len(rows), WIDTH):
                self.on_call(*rows[first : first + WIDTH])
        if len(self.rows) >= BATCH:
            self.flush()

    def count(self) -> int:
        with self._taking:
            return self._calls_taken + len(self.rows) // WIDTH

    def take(self) -> list[int]:
        with self._taking:
            rows = self.rows[:]
            del self.rows[: len(rows)]  # Rows added since the copy stay.
            self._calls_taken += len(rows) // WIDTH
            return rows

    def flush(self) -> None:
        """Once this returns, the sink has seen every row that was flushed before."""
        with self._taking:
            if rows := self.take():
                self._sink(rows)


@dataclass(frozen=True)
class Tally:
    """Some calls, aggregated. Failed ones are counted, and kept out of the summaries."""

    latency: Summary = _EMPTY
    queue_time: Summary = _EMPTY
    service_time: Summary = _EMPTY
    lateness: Summary = _EMPTY
    """How late the calls began that had a free caller: the load generator's own error."""
    errors: int = 0
    over_limit: int = 0
    last_end_ns: int = 0
    last_due_ns: int = 0
    last_idle_ns: int = 0

    @classmethod
    def of(cls, rows: list[int], config: BenchmarkConfig) -> Self:
        due, begin, end, flags = np.fromiter(rows, np.int64, len(rows)).reshape(-1, WIDTH).T
        ok, idle = flags & FAILED == 0, flags & IDLE != 0
        latency = (end - due)[ok] / 1e9
        parts = {}
        if config.rate is not None:
            waits = (begin - due) / 1e9
            parts = {
                "queue_time": Summary.of(waits[ok]),
                "service_time": Summary.of((end - begin)[ok] / 1e9),
                "lateness": Summary.of(waits[idle]),
            }
        return cls(
            latency=Summary.of(latency),
            **parts,
            errors=len(ok) - len(latency),
            over_limit=int((latency > (config.latency_limit or np.inf)).sum()),
            last_end_ns=int(end.max()),
            last_due_ns=int(due.max()),
            last_idle_ns=int(due[idle].max(initial=0)),
        )

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            _merged(self.latency, other.latency),
            _merged(self.queue_time, other.queue_time),
            _merged(self.service_time, other.service_time),
            _merged(self.lateness, other.lateness),
            self.errors + other.errors,
            self.over_limit + other.over_limit,
            max(self.last_end_ns, other.last_end_ns),
            max(self.last_due_ns, other.last_due_ns),
            max(self.last_idle_ns, other.last_idle_ns),
        )

    @property
    def calls(self) -> int:
        return self.latency.count + self.errors


class Ledger:
    """Every caller's calls: those of the open interval, and the total of the closed ones."""

    def __init__(self, config: BenchmarkConfig) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._open = Tally()
        self.total = Tally()
        self.recorders: list[Recorder] = []

    def new_recorder(self, on_call: Callable[..., None] | None) -> Recorder:
        recorder = Recorder(self._add, on_call)
        self.recorders.append(recorder)
        return recorder

    def close_interval(self) -> Tally:
        # One fold for all callers, since a fold costs the same for one row as for hundreds.
        rows: list[int] = []
        for recorder in self.recorders[:]:
            rows += recorder.take()
        if rows:
            self._add(rows)
        with self._lock:
            interval, self._open = self._open, Tally()
        self.total += interval
        return interval

    def _add(self, rows: list[int]) -> None:
        tally = Tally.of(rows, self._config)
        with self._lock:
            self._open += tally


def _merged(a: Summary, b: Summary) -> Summary:
    if a.count and b.count:
        return Summary.merge((a, b))
    return a if a.count else b
