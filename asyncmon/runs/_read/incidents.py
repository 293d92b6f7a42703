"""Benchmarks, stalls and losses, from the events that asyncmon logs about them.

A program may log anything under these names, so no field is taken to have its usual type.
"""

import contextlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from asyncmon._events.event import Event
from asyncmon._events.names import (
    BENCH_FINISH,
    BENCH_START,
    BLOCKED_EVENT,
    LOSS_EVENTS,
    WATCHDOG_EVENTS,
)
from asyncmon._log.format import typed
from asyncmon._summary.summary import Summary

T = TypeVar("T")


MOST = 2000
"""Of each kind of thing with a name. What comes after that is only counted."""
_MOST_MARKS = 20


@dataclass(frozen=True)
class BenchmarkRun:
    """A benchmark run, as its latest event describes it."""

    name: str
    time_ns: int
    status: str
    error: str | None
    callers: int | None
    offered_rate: float | None
    throughput: float | None
    latency: Summary
    overloaded: bool
    warnings: dict[str, str]
    question: str | None
    sweep_id: str | None
    parameter: str | None
    value: float | str | None

    @staticmethod
    def of(event: Event) -> "BenchmarkRun":
        data, latency = event.data, Summary()
        with contextlib.suppress(ValueError):
            latency = Summary.from_dict(data.get("latency", {}))
        warnings, value = typed(data, "warnings", dict) or {}, typed(data, "value", float)
        callers = typed(data, "num_calling_threads", int)
        return BenchmarkRun(
            name=typed(data, "name", str) or typed(data, "name_", str) or "",
            time_ns=event.time_ns,
            status=typed(data, "status", str) or "unfinished",
            error=typed(data, "error", str),
            callers=callers if callers and 0 < callers < 2**63 else None,
            offered_rate=typed(data, "offered_rate", float),
            throughput=typed(data, "throughput", float),
            latency=latency,
            overloaded=data.get("overloaded") is True,
            warnings={code: str(text) for code, text in warnings.items()},
            question=typed(data, "question", str),
            sweep_id=typed(data, "sweep_id", str),
            parameter=typed(data, "parameter", str),
            value=typed(data, "value", str) if value is None else value,
        )


@dataclass
class Stall:
    """All the stalls of one timer at one line. Without a timer, the event loop was blocked."""

    timer: str | None
    file: str | None
    line: int | None
    began: int = 0
    ended: int = 0
    longest: float = 0.0
    """Seconds. For a stall that has not ended, its age when it was reported."""
    latest: dict[str, Any] = field(default_factory=dict)
    """The time, step, rank, task, thread, labels, context and stack of the latest one."""
    moments: list[tuple[int, int | None]] = field(default_factory=list)
    """The times and steps at which the first few were reported."""

    @staticmethod
    def key(event: Event) -> tuple[str | None, str | None, int | None]:
        timer = None if event.name.startswith(BLOCKED_EVENT) else str(event.data.get("timer"))
        return timer, typed(event.data, "file", str), typed(event.data, "line", int)

    @property
    def count(self) -> int:
        return max(self.began, self.ended)  # a filter may leave an end without its beginning

    @property
    def unended(self) -> int:
        return self.count - self.ended

    def add(self, event: Event, rank: int | None) -> None:
        data, is_end = event.data, event.name.endswith(".end")
        self.began, self.ended = self.began + (not is_end), self.ended + is_end
        self.longest = max(self.longest, typed(data, "duration" if is_end else "age", float) or 0)
        if not is_end and len(self.moments) < _MOST_MARKS:
            self.moments.append((event.time_ns, event.step))
        if not self.latest or (not is_end and event.time_ns >= self.latest["time_ns"]):
            self.latest = {
                "time_ns": event.time_ns,
                "step": event.step,
                "rank": rank if (own := typed(data, "rank", int)) is None else own,
                "task": typed(data, "task", str),
                "thread": typed(data, "thread", str),
                "labels": typed(data, "labels", dict) or {},
                "context": event.context,
                # `StructlogSink` renames it, as structlog has a `stack` of its own.
                "stack": typed(data, "stack", str) or typed(data, "stack_", str) or "",
            }


class Incidents:
    def __init__(self, left_out: Counter[str]) -> None:
        self._left_out = left_out
        self._benchmarks: dict[str, BenchmarkRun] = {}
        self._stalls: dict[Hashable, Stall] = {}
        self.losses: dict[str, Counter[str]] = {}
        """By handler, how many events were "dropped" and how many "failed"."""

    def benchmarks(self) -> list[BenchmarkRun]:
        return sorted(self._benchmarks.values(), key=lambda run: run.time_ns)

    def stalls(self) -> list[Stall]:
        """Those that never ended come first, and then the longest."""
        return sorted(self._stalls.values(), key=lambda stall: (not stall.unended, -stall.longest))

    def awaits(self, end: Event) -> bool:
        """Whether a stall has begun that this event would end."""
        stall = self._stalls.get(Stall.key(end))
        return stall is not None and stall.unended > 0

    def add(self, event: Event, rank: int | None) -> None:
        name, data, left_out = event.name, event.data, self._left_out
        if name in (BENCH_START, BENCH_FINISH) and (run_id := typed(data, "run_id", str)):
            is_news = name == BENCH_FINISH or run_id not in self._benchmarks
            if is_news and has_room(self._benchmarks, run_id, "benchmarks", left_out):
                self._benchmarks[run_id] = BenchmarkRun.of(event)
        elif name in WATCHDOG_EVENTS:
            if has_room(self._stalls, key := Stall.key(event), "places of stalls", left_out):
                self._stalls.setdefault(key, Stall(*key)).add(event, rank)
        elif name in LOSS_EVENTS:
            handler = str(data.get("handler"))
            if has_room(self.losses, handler, "handlers", left_out):
                counts = self.losses.setdefault(handler, Counter())
                counts[name.removeprefix("asyncmon.")] += typed(data, "count", int) or 0


def has_room(held: Any, key: Hashable, kind: str, left_out: Counter[str]) -> bool:
    """Whether `key` is in `held` or may be added. If not, that is counted under `kind`."""
    if key in held or len(held) < MOST:
        return True
    left_out[kind] += 1
    return False
