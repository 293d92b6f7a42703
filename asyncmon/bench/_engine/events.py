"""What every run does, benchmark or lockstep: check for overlap, and report on the bus."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from asyncmon._bus import Bus, core_of
from asyncmon._events.names import BENCH_FINISH, BENCH_START
from asyncmon._runtime import native
from asyncmon._runtime.checks import check_name
from asyncmon._runtime.endings import outcome_of
from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon.bench._callers.records import CallRecord
from asyncmon.bench._callers.replies import describe
from asyncmon.bench._callers.totals import CallTotals, tpot_of

_lock = native.Lock()
_running: dict[object, str | None] = {}  # each run's exclusive option


@contextmanager
def registered_run(exclusive_option: str | None = None) -> Iterator[None]:
    """Count as a running run. `exclusive_option` names an option that affects the whole process."""
    key = object()
    with _lock:
        options = [option for option in (exclusive_option, *_running.values()) if option]
        if options and _running:
            raise RuntimeError(
                f"{options[0]} affects the whole process, so a run that uses it cannot overlap "
                "another: run them one after the other"
            )
        _running[key] = exclusive_option
    try:
        yield
    finally:
        with _lock:
            del _running[key]


def name_of(subject: object, name: str | None) -> str:
    """The name that was given, or else the subject's own."""
    if name is not None:
        return check_name(name)
    # A ScriptModule remembers the class that it was made from.
    for attribute in ("original_name", "__name__"):
        own = getattr(subject, attribute, None)
        if isinstance(own, str):
            return own
    return type(subject).__name__


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def latency_fields(latency: Summary) -> dict[str, float | None]:
    if not latency.count:
        return dict.fromkeys(("mean", "max", *QUANTILES))
    quantiles = {name: latency.quantile(quantile) for name, quantile in QUANTILES.items()}
    return {"mean": latency.mean, "max": latency.max, **quantiles}


def token_fields(totals: CallTotals, seconds: float) -> dict[str, float | None]:
    fields: dict[str, float | None] = dict.fromkeys(
        ("tokens_per_second", "input_tokens_per_second")
    )
    if totals.tokens and seconds:
        fields["tokens_per_second"] = totals.tokens / seconds
    if totals.lengths.input.tokens and seconds:
        fields["input_tokens_per_second"] = totals.lengths.input.tokens / seconds
    for part in ("ttft", "itl", "tpot"):
        figures = latency_fields(getattr(totals, part))
        for name in ("mean", "p50", "p99"):
            fields[f"{part}_{name}"] = figures[name]
    return fields


def call_fields(call: CallRecord) -> dict[str, Any]:
    ttft = None
    tpot = None
    if call.first_token:
        ttft = (call.first_token - call.due) / 1e9
        if call.paced_tokens > 0:
            tpot = float(tpot_of(call))
    return {
        "latency": (call.end - call.due) / 1e9,
        "queue_time": (call.begin - call.due) / 1e9,
        "ok": not call.failed,
        "tokens": call.tokens,
        "ttft": ttft,
        "tpot": tpot,
    }


class RunEvents:
    """The events of one run. `tags` go on its first and last."""

    def __init__(self, bus: Bus, name: str, tags: Mapping[str, Any]) -> None:
        self.name = name
        self.run_id = new_id()
        self._figures: dict[str, Any] = {}
        self._bus = bus
        self._tags = tags

    def emit(self, event: str, /, **data: Any) -> None:
        self._bus.emit(event, run_id=self.run_id, name=self.name, **data)

    def hears(self, event: str) -> bool:
        return core_of(self._bus).hears(event)

    @contextmanager
    def reporting(self, **settings: Any) -> Iterator[None]:
        """Emit `bench.start`, and at the end `bench.finish` with the figures set by then."""
        status = "ok"
        problem = None
        try:
            self.emit(BENCH_START, **self._tags, **settings)
            yield
        except BaseException as error:
            if outcome_of(error).status == "failed":
                status = "failed"
                problem = describe(error)
            else:
                status = "cancelled"  # Even a clean exit cuts a run short.
            raise
        finally:
            self.emit(BENCH_FINISH, status=status, error=problem, **self._tags, **self._figures)

    def set_figures(self, latency: Summary, seconds: float, **more: Any) -> None:
        self._figures = {
            "num_iters": latency.count,
            "total_time": seconds,
            "throughput": latency.count / seconds if seconds else 0.0,
            **latency_fields(latency),
            **more,
            "latency": latency.to_dict(),
        }
