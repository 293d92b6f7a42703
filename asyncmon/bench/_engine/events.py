"""What every run does, benchmark or lockstep: check for overlap, and report on the bus."""

import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from asyncmon._bus import Bus, core_of
from asyncmon._events.names import BENCH_FINISH, BENCH_START
from asyncmon._runtime.checks import check_name
from asyncmon._runtime.endings import outcome_of
from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon.bench._callers.replies import describe

_lock = threading.Lock()
_running: dict[object, str | None] = {}


@contextmanager
def registered_run(exclusive_option: str | None = None) -> Iterator[None]:
    """Count as a running run. `exclusive_option` names an option that affects the whole process."""
    key = object()
    with _lock:
        option = exclusive_option or next(filter(None, _running.values()), None)
        if option and _running:
            raise RuntimeError(
                f"{option} affects the whole process, so a run that uses it cannot overlap "
                "another: run them one after the other"
            )
        _running[key] = exclusive_option
    try:
        yield
    finally:
        with _lock:
            del _running[key]


def name_of(subject: object, name: str | None) -> str:
    if name is None:
        # A ScriptModule remembers the class that it was made from.
        names = (getattr(subject, key, None) for key in ("original_name", "__name__"))
        return next((n for n in names if isinstance(n, str)), type(subject).__name__)
    return check_name(name)


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def latency_fields(latency: Summary) -> dict[str, float | None]:
    values = {"mean": latency.mean, "max": latency.max}
    values |= {name: latency.quantile(q) for name, q in QUANTILES.items()}
    return {name: value if latency.count else None for name, value in values.items()}


class RunEvents:
    """The events of one run. `tags` go on its first and last."""

    def __init__(self, bus: Bus, name: str, tags: Mapping[str, Any]) -> None:
        self.name = name
        self.run_id = new_id()
        self.outcome: dict[str, Any] = {}
        self._bus = bus
        self._tags = tags

    def emit(self, event: str, /, **data: Any) -> None:
        self._bus.emit(event, run_id=self.run_id, name=self.name, **data)

    def hears(self, event: str) -> bool:
        return core_of(self._bus).hears(event)

    @contextmanager
    def reporting(self, **settings: Any) -> Iterator[None]:
        """Emit `bench.start`, and at the end `bench.finish` with `outcome` as it is by then."""
        status = "ok"
        problem = None
        try:
            self.emit(BENCH_START, **self._tags, **settings)
            yield
        except BaseException as error:
            status = "cancelled"
            if outcome_of(error).error is not None:
                status = "failed"
                problem = describe(error)
            raise
        finally:
            self.emit(BENCH_FINISH, status=status, error=problem, **self._tags, **self.outcome)

    def set_outcome(self, latency: Summary, seconds: float, **more: Any) -> None:
        self.outcome = {
            "num_iters": latency.count,
            "total_time": seconds,
            "throughput": latency.count / seconds if seconds else 0.0,
            **latency_fields(latency),
            **more,
            "latency": latency.to_dict(),
        }
