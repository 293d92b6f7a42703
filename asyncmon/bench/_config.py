"""The options of a run, and their checks."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any, Literal

from asyncmon._runtime.checks import brief, check_int

DEFAULT_ITERS = 100
DEFAULT_WARMUP = 10


@dataclass(slots=True)
class BenchmarkConfig:
    """Every option of a run. Times are in seconds. Values are checked when a run starts."""

    num_calling_threads: int = 1
    """How many callers there are, be they threads, tasks or processes."""
    num_warmup_iters: int = 1
    """Unmeasured calls by each caller."""
    num_iters: int = DEFAULT_ITERS
    """Measured calls, shared between the callers."""
    profiler_output_path: str | os.PathLike[str] = ""
    """Where to write a Chrome trace of the measured calls."""
    num_worker_threads: int = 1
    """Must be 1, as in torch."""
    callers: Literal["thread", "task", "process"] | None = None
    """Who calls. None means tasks for an async model, and otherwise threads."""
    duration: float | None = None
    """Run for this long, instead of for `num_iters` calls."""
    rate: float | None = None
    """Arrivals a second. None means that each caller calls back to back."""
    arrivals: Literal["poisson", "constant"] = "poisson"
    max_queue_time: float = 5.0
    """Give up, as overloaded, when an arrival has waited this long for a caller."""
    latency_limit: float | None = None
    """Calls that take longer do not count as goodput."""
    on_error: Literal["raise", "count"] = "raise"
    intra_op_threads: int | None = None
    """torch's thread count for the run."""
    seed: int = 0
    """Fixes the choice of inputs and the arrival times."""
    interval: float = 0.5
    """The time between `bench.latency` events."""


def make_config(options: Mapping[str, Any]) -> BenchmarkConfig:
    """The config that `benchmark(**options)` stands for."""
    known = [field.name for field in fields(BenchmarkConfig)]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"unknown option {unknown[0]!r}: the options are {', '.join(known)}")
    return BenchmarkConfig(**{"num_warmup_iters": DEFAULT_WARMUP, **options})


def checked(config: BenchmarkConfig) -> BenchmarkConfig:
    """A copy that holds only plain, valid values."""
    config = replace(config)
    if config.num_worker_threads != 1:
        raise RuntimeError(
            f"num_worker_threads must be 1, not {config.num_worker_threads!r}: "
            "use num_calling_threads or intra_op_threads for parallelism"
        )
    counts = {"num_calling_threads": 1, "num_warmup_iters": 0, "num_iters": 1, "seed": 0}
    for name, least in counts.items():
        setattr(config, name, check_int(getattr(config, name), name, least))
    for name in ("max_queue_time", "interval"):
        setattr(config, name, positive(name, getattr(config, name)))
    for name in ("duration", "rate", "latency_limit"):
        if (value := getattr(config, name)) is not None:
            setattr(config, name, positive(name, value))
    if config.intra_op_threads is not None:
        config.intra_op_threads = check_int(config.intra_op_threads, "intra_op_threads", 1)
    one_of("callers", config.callers, ("thread", "task", "process", None))
    one_of("arrivals", config.arrivals, ("poisson", "constant"))
    one_of("on_error", config.on_error, ("raise", "count"))
    if config.duration is not None and config.num_iters != DEFAULT_ITERS:
        raise ValueError(
            f"num_iters={config.num_iters} and duration={config.duration} both say how long "
            "to run: give only one"
        )
    path = config.profiler_output_path or ""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"profiler_output_path must be a str or a Path, not {path!r}")
    config.profiler_output_path = os.fspath(path)
    return config


def as_data(config: BenchmarkConfig) -> dict[str, Any]:
    """The fields of a checked config, with no `num_iters` when it is not what ends the run."""
    return asdict(config) | ({} if config.duration is None else {"num_iters": None})


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number (times are in seconds), not {brief(value)}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be above zero and finite, not {brief(value)}")
    return float(value)


def one_of(name: str, value: object, choices: Collection[str | None]) -> None:
    if value not in tuple(choices):
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, not {brief(value)}"
        )
