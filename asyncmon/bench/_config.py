"""The options of a run, and their checks."""

import math
import os
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, Literal

from asyncmon._runtime.checks import brief, check_int

DEFAULT_ITERS = 100
DEFAULT_WARMUP = 10
MOST_CALLERS = 10_000
"""How many calls can be in flight with `num_calling_threads=None`."""
OBJECTIVES = ("ttft", "tpot", "latency")
_LATEST_FIRST_ARRIVAL = 86_400  # Any later, and the times are surely clock times.


@dataclass(slots=True)
class BenchmarkConfig:
    """Every option of a run. Times are in seconds. Values are checked when a run starts."""

    num_calling_threads: int | None = 1
    """How many callers there are, be they threads, tasks or processes. None, for an async
    model with a rate, means as many as the arrivals need, up to 10,000."""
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
    arrivals: Literal["poisson", "constant"] | Sequence[float] = "poisson"
    """How calls arrive at `rate`. Or, in place of a rate, the time of each arrival."""
    max_queue_time: float = 5.0
    """Give up, as overloaded, when an arrival has waited this long for a caller."""
    latency_limit: float | None = None
    """Calls that take longer do not count as goodput."""
    on_error: Literal["raise", "count"] = "raise"
    """Whether a failed call ends the run."""
    intra_op_threads: int | None = None
    """torch's thread count for the run."""
    seed: int = 0
    """Fixes the choice of inputs and the arrival times."""
    interval: float = 0.5
    """The time between `bench.latency` events."""
    timeout: float | None = None
    """A call that takes longer fails with a `TimeoutError`, and the run does not wait for it."""
    objectives: Mapping[str, float] | None = None
    """Limits on each call's "ttft", "tpot" and "latency". Goodput counts calls within them all."""
    order: Literal["random", "sequential"] = "random"
    """How calls get their inputs. "sequential" uses each once before any repeats."""
    batch_size: int | None = None
    """Repeat or cut the rows of each input to this many."""


@dataclass(slots=True)
class TaggedConfig(BenchmarkConfig):
    """The config of a run in a series. `tags` go on the run's first and last event."""

    tags: Mapping[str, Any] = field(default_factory=dict)


def make_config(options: Mapping[str, Any]) -> BenchmarkConfig:
    """The config that `benchmark(**options)` stands for."""
    known = [field.name for field in fields(BenchmarkConfig)]
    for name in options:
        if name not in known:
            raise TypeError(f"unknown option {name!r}: the options are {', '.join(known)}")
    return BenchmarkConfig(**{"num_warmup_iters": DEFAULT_WARMUP, **options})


def options_of(config: BenchmarkConfig) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in fields(BenchmarkConfig)}


def checked(config: BenchmarkConfig) -> BenchmarkConfig:
    """A copy that holds only plain, valid values."""
    config = BenchmarkConfig(**options_of(config))
    if config.num_worker_threads != 1:
        raise RuntimeError(
            f"num_worker_threads must be 1, not {config.num_worker_threads!r}: "
            "use num_calling_threads or intra_op_threads for parallelism"
        )
    for name, least in {"num_warmup_iters": 0, "num_iters": 1, "seed": 0}.items():
        setattr(config, name, check_int(getattr(config, name), name, least))
    for name in ("num_calling_threads", "intra_op_threads", "batch_size"):
        if (value := getattr(config, name)) is not None:
            setattr(config, name, check_int(value, name, 1))
    for name in ("max_queue_time", "interval"):
        setattr(config, name, positive(name, getattr(config, name)))
    for name in ("duration", "rate", "latency_limit", "timeout"):
        if (value := getattr(config, name)) is not None:
            setattr(config, name, positive(name, value))
    one_of("callers", config.callers, ("thread", "task", "process", None))
    one_of("on_error", config.on_error, ("raise", "count"))
    one_of("order", config.order, ("random", "sequential"))
    config.objectives = _checked_objectives(config.objectives)
    config.arrivals = _checked_arrivals(config.arrivals)
    path = config.profiler_output_path or ""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"profiler_output_path must be a str or a Path, not {path!r}")
    config.profiler_output_path = os.fspath(path)
    _check_combinations(config)
    if not isinstance(config.arrivals, str) and config.duration is None:
        config.num_iters = len(config.arrivals)
    return config


def _checked_objectives(given: object) -> dict[str, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f"objectives must be a dict such as {{'ttft': 0.2}}, not {brief(given)}")
    for name in given:
        one_of("an objective", name, OBJECTIVES)
    objectives = {name: positive(f"objectives[{name!r}]", given[name]) for name in given}
    return objectives or None


def _checked_arrivals(given: Any) -> Any:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        one_of("arrivals, unless it is a list of times,", given, ("poisson", "constant"))
        return given
    if hasattr(given, "tolist"):  # an array or a tensor
        given = given.tolist()
    times: list[float] = []
    previous = 0.0
    for index, time in enumerate(given):
        # The first test is a short cut, as there may be millions.
        if type(time) is not float and (isinstance(time, bool) or not isinstance(time, Real)):
            raise TypeError(f"arrivals[{index}] must be a number of seconds, not {brief(time)}")
        seconds = float(time)
        if not previous <= seconds < math.inf:
            raise ValueError(
                f"arrivals[{index}] is {time}: give finite times from the run's start, in "
                "rising order, and not the gaps between them"
            )
        times.append(seconds)
        previous = seconds
    if not times:
        raise ValueError("arrivals is empty: give the time of at least one call")
    if times[0] > _LATEST_FIRST_ARRIVAL:
        raise ValueError(
            f"the first arrival is {times[0]} seconds after the run's start: "
            "if these are clock times, subtract the first from each"
        )
    return tuple(times)


def _check_combinations(config: BenchmarkConfig) -> None:
    if config.duration is not None and config.num_iters != DEFAULT_ITERS:
        raise ValueError(
            f"num_iters={config.num_iters} and duration={config.duration} both say how long "
            "to run: give only one"
        )
    if not isinstance(config.arrivals, str):
        if config.rate is not None:
            raise ValueError("rate and a list of arrivals both say when calls come: give only one")
        if config.num_iters not in (DEFAULT_ITERS, len(config.arrivals)):
            raise ValueError(
                f"num_iters={config.num_iters}, but there are {len(config.arrivals)} arrivals: "
                "drop num_iters, and cut the list if it is too long"
            )
    can_add_callers = has_arrivals(config) and config.callers in ("task", None)
    if config.num_calling_threads is None and not can_add_callers:
        raise ValueError(
            "num_calling_threads=None adds task callers as calls arrive, so it needs an async "
            "model, and a rate or a list of arrivals: give those, or a number of callers"
        )
    if config.latency_limit not in (None, limits(config).get("latency")):
        raise ValueError("latency_limit and objectives['latency'] differ: give only one")
    if config.timeout and config.profiler_output_path:
        raise ValueError(
            "a call that outlives its timeout can crash the profiler as it stops: "
            "give timeout or profiler_output_path, not both"
        )


def has_arrivals(config: BenchmarkConfig) -> bool:
    """Whether calls come on a schedule, and not back to back."""
    return config.rate is not None or not isinstance(config.arrivals, str)


def offered_rate(config: BenchmarkConfig) -> float | None:
    """Arrivals a second, on average. None for calls that come back to back, or all at once."""
    times = config.arrivals
    if isinstance(times, str):
        return config.rate
    if config.duration:
        return bisect_left(times, config.duration) / config.duration
    span = times[-1] - times[0]
    if span <= 0:
        return None
    return (len(times) - 1) / span


def limits(config: BenchmarkConfig) -> dict[str, float]:
    """The objectives, `latency_limit` among them."""
    found = {}
    if config.latency_limit:
        found["latency"] = config.latency_limit
    found.update(config.objectives or {})
    return found


def as_data(config: BenchmarkConfig) -> dict[str, Any]:
    """The fields of a checked config, with no `num_iters` when it is not what ends the run."""
    data = options_of(config)
    if config.objectives:
        data["objectives"] = dict(config.objectives)
    if not isinstance(config.arrivals, str):
        data["arrivals"] = list(config.arrivals)
    if config.duration is not None:
        data["num_iters"] = None
    return data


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
