"""From the timestamps of each call to summaries, in constant memory.

A caller only appends to its recorder's lists, without a lock. Whoever takes from them removes
just the items that it copied, so none is lost.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np

from asyncmon._summary.summary import Summary
from asyncmon.bench._callers.replies import Reply, describe
from asyncmon.bench._callers.unfinished import UnfinishedCalls
from asyncmon.bench._config import BenchmarkConfig, has_arrivals, limits

FLUSH_SIZE = 4096
_EMPTY = Summary()


class CallRecord(NamedTuple):
    """One call, in readings of the real clock. Each field is an int, or an array for many calls."""

    due: Any
    begin: Any
    end: Any
    failed: Any = 0
    found_caller: Any = 0
    """A caller was free when the call was due, so any wait is the load generator's fault."""
    first_token: Any = 0
    tokens: Any = 0
    tokens_are_guessed: Any = 0
    check_ns: Any = 0


_WIDTH = len(CallRecord._fields)


class RecordedCalls(NamedTuple):
    """Calls on their way from a recorder to the totals, maybe from another process."""

    spans: list[int]
    """The beginning and the end of each call that has nothing else to tell."""
    rows: list[int]
    """A `CallRecord` for each other call."""
    gaps: list[int]
    errors: list[tuple[str, str]]
    """The kind of each error, and for the first of a kind its text."""

    @property
    def calls(self) -> int:
        return len(self.spans) // 2 + len(self.rows) // _WIDTH

    def add(self, other: "RecordedCalls") -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours.extend(theirs)  # type: ignore[attr-defined]

    def each_row(self) -> Iterator[CallRecord]:
        for begin, end in zip(self.spans[::2], self.spans[1::2], strict=True):
            yield CallRecord(begin, begin, end)
        for first in range(0, len(self.rows), _WIDTH):
            yield CallRecord(*self.rows[first : first + _WIDTH])

    def columns(self) -> CallRecord:
        table = np.zeros((self.calls, _WIDTH), np.int64)
        spans = np.fromiter(self.spans, np.int64, len(self.spans)).reshape(-1, 2)
        table[: len(spans), :3] = spans[:, [0, 0, 1]]
        table[len(spans) :] = np.fromiter(self.rows, np.int64, len(self.rows)).reshape(-1, _WIDTH)
        return CallRecord(*table.T)


class Recorder:
    """One caller's calls, until they are flushed to `sink` or taken."""

    def __init__(
        self,
        sink: Callable[[RecordedCalls], object],
        on_call: Callable[[CallRecord], None] | None = None,
    ) -> None:
        self._sink = sink
        self.on_call = on_call
        self._held = RecordedCalls([], [], [], [])
        self.spans = self._held.spans
        self._error_kinds: set[str] = set()
        self._taking = threading.RLock()
        self._calls_taken = 0
        self.free_ns = 0
        """When the caller last became free."""
        self.gave_up = False

    def add(self, due: int, begin: int, reply: Reply) -> None:
        """`due` is 0 for a call without an arrival time."""
        held, failed = self._held, reply.error is not None
        if reply.error is not None:
            kind = type(reply.error).__name__
            held.errors.append((kind, "" if kind in self._error_kinds else describe(reply.error)))
            self._error_kinds.add(kind)
        else:
            held.gaps.extend(reply.gaps)
        row = (
            *(due or begin, begin, reply.end_ns, failed, due > self.free_ns),
            *(reply.first_token_ns, reply.tokens, reply.tokens_are_guessed, reply.check_ns),
        )
        held.rows.extend(row)
        self.free_ns = reply.end_ns + reply.check_ns
        if self.on_call:
            self.on_call(CallRecord(*row))
        if len(held.rows) + len(held.gaps) >= 4 * FLUSH_SIZE:
            self.flush()

    def extend(self, batch: RecordedCalls) -> None:
        """Add the calls that a recorder in another process took."""
        if self.on_call:
            for row in batch.each_row():
                self.on_call(row)
        self._held.add(batch)
        self.flush()

    def count(self) -> int:
        with self._taking:
            return self._calls_taken + self._held.calls

    def has_calls(self) -> bool:
        return any(self._held)

    def take(self) -> RecordedCalls:
        with self._taking:
            batch = RecordedCalls(*map(_take, self._held))
            self._calls_taken += batch.calls
            return batch

    def flush(self) -> None:
        """Once this returns, the sink has seen every call that was flushed before."""
        with self._taking:
            if self.has_calls():
                self._sink(self.take())


def _take(items: Any) -> Any:
    taken = items[:]
    del items[: len(taken)]  # Items added since the copy stay.
    return taken


@dataclass(frozen=True)
class CallTotals:
    """Some calls, aggregated. Failed ones are counted, and kept out of the summaries."""

    latency: Summary = _EMPTY
    queue_time: Summary = _EMPTY
    service_time: Summary = _EMPTY
    latency_if_on_time: Summary = _EMPTY
    """Without the time by which the load generator was late."""
    ttft: Summary = _EMPTY
    itl: Summary = _EMPTY
    tpot: Summary = _EMPTY
    tokens: int = 0
    guessed_streams: int = 0
    errors: int = 0
    errors_by_kind: Counter[str] = field(default_factory=Counter)
    error_texts: dict[str, str] = field(default_factory=dict)
    misses: int = 0
    """Calls that succeeded, but not within the objectives."""
    misses_if_on_time: int = 0
    misses_if_never_queued: int = 0
    check_ns: int = 0
    last_end_ns: int = 0
    last_due_ns: int = 0
    last_idle_ns: int = 0
    """The latest arrival that found a free caller."""

    @classmethod
    def of(cls, batch: RecordedCalls, calls: CallRecord, config: BenchmarkConfig) -> Self:
        succeeded = calls.failed == 0
        ok = calls if succeeded.all() else CallRecord(*(column[succeeded] for column in calls))
        latency, streamed = (ok.end - ok.due) / 1e9, ok.first_token > 0
        parts: dict[str, Any] = {"misses": _count_misses(ok, ok.due, config)}
        if has_arrivals(config):
            # A fixed number of callers can all be busy. Otherwise every wait is lateness.
            was_late = ok.found_caller | (config.num_calling_threads is None)
            on_time = np.where(was_late, ok.begin, ok.due)
            parts |= {
                "queue_time": Summary.of((ok.begin - ok.due) / 1e9),
                "service_time": Summary.of((ok.end - ok.begin) / 1e9),
                "latency_if_on_time": Summary.of((ok.end - on_time) / 1e9),
                "misses_if_on_time": _count_misses(ok, on_time, config),
                "misses_if_never_queued": _count_misses(ok, ok.begin, config),
                "last_idle_ns": int(calls.due[calls.found_caller > 0].max(initial=0)),
            }
        if streamed.any() or batch.gaps:
            parts |= {
                "ttft": Summary.of((ok.first_token - ok.due)[streamed] / 1e9),
                "itl": Summary.of(np.array(batch.gaps, np.int64) / 1e9),
                "tpot": Summary.of(tpot_of(ok)[streamed & (ok.tokens > 1)]),
            }
        return cls(
            latency=Summary.of(latency),
            **parts,
            tokens=int(ok.tokens.sum()),
            guessed_streams=int(ok.tokens_are_guessed.sum()),
            errors=len(succeeded) - len(latency),
            errors_by_kind=Counter(kind for kind, _ in batch.errors),
            error_texts={kind: text for kind, text in batch.errors if text},
            check_ns=int(calls.check_ns.sum()),
            last_end_ns=int((calls.end + calls.check_ns).max(initial=0)),
            last_due_ns=int(calls.due.max(initial=0)),
        )

    def __add__(self, other: "CallTotals") -> "CallTotals":
        names = (each.name for each in fields(self))
        return CallTotals(*(_joined(n, getattr(self, n), getattr(other, n)) for n in names))

    @property
    def calls(self) -> int:
        return self.latency.count + self.errors


def tpot_of(calls: CallRecord) -> Any:
    """Seconds for each token after the first."""
    return (calls.end - calls.first_token) / np.maximum(calls.tokens - 1, 1) / 1e9


def _count_misses(calls: CallRecord, arrival: np.ndarray, config: BenchmarkConfig) -> int:
    """A call without a token misses an objective on tokens. One with a single token meets TPOT."""
    missed, silent = np.zeros(len(arrival), bool), calls.first_token == 0
    for name, limit in limits(config).items():
        if name == "latency":
            missed |= (calls.end - arrival) / 1e9 > limit
        elif name == "ttft":
            missed |= silent | ((calls.first_token - arrival) / 1e9 > limit)
        else:
            missed |= silent | ((calls.tokens > 1) & (tpot_of(calls) > limit))
    return int(missed.sum())


def _joined(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, Summary):
        return Summary.merge((a, b)) if a.count and b.count else a if a.count else b
    if name == "error_texts":
        return b | a
    return max(a, b) if name.startswith("last_") else a + b


class RunRecords:
    """Every caller's calls: those of the open interval, and the total of the closed ones."""

    def __init__(self, config: BenchmarkConfig) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._open = CallTotals()
        self.total = CallTotals()
        self.unfinished = UnfinishedCalls(config)
        self.recorders: list[Recorder] = []
        self.start_ns = 0
        """When the measured phase began, or 0 before that."""

    def new_recorder(self, on_call: Callable[[CallRecord], None] | None) -> Recorder:
        recorder = Recorder(self._add, on_call)
        self.recorders.append(recorder)
        return recorder

    def close_interval(self) -> CallTotals:
        # One fold for all callers, since a fold costs the same for one row as for hundreds.
        batch = RecordedCalls([], [], [], [])
        for recorder in self.recorders[:]:
            if recorder.has_calls():
                batch.add(recorder.take())
        if any(batch):
            self._add(batch)
        with self._lock:
            interval, self._open = self._open, CallTotals()
        self.total += interval
        return interval

    def _add(self, batch: RecordedCalls) -> None:
        calls = batch.columns()
        totals = CallTotals.of(batch, calls, self._config)
        with self._lock:
            self._open += totals
            if has_arrivals(self._config):
                self.unfinished.add(calls.due - self.start_ns, calls.end - self.start_ns)
