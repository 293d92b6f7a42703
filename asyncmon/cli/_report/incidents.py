"""Benchmarks, stalls and losses, from the events that asyncmon logs about them.

A program may log anything under these names, so no field is taken to have its usual type.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any, TypeVar

from asyncmon import Event, Summary

T = TypeVar("T")

BENCH_EVENTS = ("bench.start", "bench.finish")
BLOCKED_EVENT = "asyncmon.loop.blocked"
STALL_EVENTS = ("asyncmon.stall", "asyncmon.stall.end", BLOCKED_EVENT, f"{BLOCKED_EVENT}.end")
MISSING_EVENT = "asyncmon.ranks.missing"
LOSS_EVENTS = ("asyncmon.dropped", "asyncmon.failed")
_BENCH_DETAILS = ("latency", "call", "iteration", "caller.start", "caller.finish")
TABLED_EVENTS = frozenset(
    (*BENCH_EVENTS, *(f"bench.{each}" for each in _BENCH_DETAILS), *STALL_EVENTS, *LOSS_EVENTS)
)
"""Those that a table of their own stands for. Any other `bench.*` is the user's."""


def typed(data: dict[str, Any], key: str, kind: type[T]) -> T | None:
    value = data.get(key)
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    return value if type(value) is kind else None


@dataclass(frozen=True)
class Run:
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
    def of(event: Event) -> "Run":
        data, latency = event.data, Summary()
        with contextlib.suppress(ValueError):
            latency = Summary.from_dict(data.get("latency", {}))
        warnings, value = typed(data, "warnings", dict) or {}, typed(data, "value", float)
        callers = typed(data, "num_calling_threads", int)
        return Run(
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
    """The time, step, task, thread, labels, context and stack of the latest one."""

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

    def add(self, event: Event) -> None:
        data, is_end = event.data, event.name.endswith(".end")
        self.began, self.ended = self.began + (not is_end), self.ended + is_end
        self.longest = max(self.longest, typed(data, "duration" if is_end else "age", float) or 0)
        if not self.latest or (not is_end and event.time_ns >= self.latest["time_ns"]):
            self.latest = {
                "time_ns": event.time_ns,
                "step": event.step,
                "task": typed(data, "task", str),
                "thread": typed(data, "thread", str),
                "labels": typed(data, "labels", dict) or {},
                "context": event.context,
                # `StructlogSink` renames it, as structlog has a `stack` of its own.
                "stack": typed(data, "stack", str) or typed(data, "stack_", str) or "",
            }
