"""From the timestamps of each call to summaries, in constant memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from asyncmon._runtime import native
from asyncmon._summary.summary import Summary
from asyncmon.bench._callers.lengths import LengthTotals
from asyncmon.bench._callers.records import CallRecord, RecordedCalls, Recorder
from asyncmon.bench._callers.unfinished import UnfinishedCalls
from asyncmon.bench._config import BenchmarkConfig, has_arrivals, limits

_EMPTY = Summary()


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
    """Those for which each chunk was taken for one token."""
    unpaced_streams: int = 0
    """Those whose TPOT cannot be known."""
    lengths: LengthTotals = field(default_factory=LengthTotals)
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
        """The totals of `batch`, whose `columns()` are `calls`."""
        succeeded = calls.failed == 0
        ok = calls
        if not succeeded.all():
            ok = CallRecord(*(column[succeeded] for column in calls))
        latency = (ok.end - ok.due) / 1e9
        streamed = ok.first_token > 0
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
                "tpot": Summary.of(tpot_of(ok)[ok.paced_tokens > 0]),
            }
        return cls(
            latency=Summary.of(latency),
            **parts,
            tokens=int(ok.tokens.sum()),
            guessed_streams=int(ok.tokens_are_guessed.sum()),
            unpaced_streams=int((ok.paced_tokens < 0).sum()),
            lengths=LengthTotals.of(batch.counts),
            errors=len(succeeded) - len(latency),
            errors_by_kind=Counter(kind for kind, _ in batch.errors),
            error_texts={kind: text for kind, text in batch.errors if text},
            check_ns=int(calls.check_ns.sum()),
            last_end_ns=int((calls.end + calls.check_ns).max(initial=0)),
            last_due_ns=int(calls.due.max(initial=0)),
        )

    def __add__(self, other: "CallTotals") -> "CallTotals":
        joined = {}
        for part in fields(self):
            earlier = getattr(self, part.name)
            later = getattr(other, part.name)
            joined[part.name] = _joined(part.name, earlier, later)
        return CallTotals(**joined)

    @property
    def calls(self) -> int:
        return self.latency.count + self.errors


def tpot_of(calls: CallRecord) -> Any:
    """Seconds for each token after the first."""
    return calls.paced_ns / np.maximum(calls.paced_tokens, 1) / 1e9


def _count_misses(calls: CallRecord, arrival: np.ndarray, config: BenchmarkConfig) -> int:
    """How many calls missed an objective, had they arrived at these times.

    A call without a token misses an objective on tokens. One with a single token meets TPOT,
    and one whose TPOT is unknown does not.
    """
    missed = np.zeros(len(arrival), bool)
    silent = calls.first_token == 0
    for name, limit in limits(config).items():
        if name == "latency":
            missed |= (calls.end - arrival) / 1e9 > limit
        elif name == "ttft":
            missed |= silent | ((calls.first_token - arrival) / 1e9 > limit)
        else:
            too_slow = (calls.paced_tokens > 0) & (tpot_of(calls) > limit)
            missed |= silent | too_slow | (calls.paced_tokens < 0)
    return int(missed.sum())


def _joined(name: str, earlier: Any, later: Any) -> Any:
    """One field of a sum of totals."""
    if isinstance(earlier, Summary):
        if earlier.count and later.count:
            return Summary.merge((earlier, later))
        return earlier if earlier.count else later
    if name == "error_texts":
        return later | earlier  # The first text of a kind stays.
    if name.startswith("last_"):
        return max(earlier, later)
    return earlier + later


class RunRecords:
    """Every caller's calls: those of the open interval, and the total of the closed ones."""

    def __init__(self, config: BenchmarkConfig) -> None:
        self._config = config
        self._lock = native.Lock()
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
        batch = RecordedCalls.empty()
        for recorder in self.recorders[:]:
            if recorder.has_calls():
                batch.add(recorder.take())
        if any(batch):
            self._add(batch)
        with self._lock:
            interval = self._open
            self._open = CallTotals()
        self.total += interval
        return interval

    def _add(self, batch: RecordedCalls) -> None:
        calls = batch.columns()
        totals = CallTotals.of(batch, calls, self._config)
        with self._lock:
            self._open += totals
            if has_arrivals(self._config):
                self.unfinished.add(calls.due - self.start_ns, calls.end - self.start_ns)
