"""The result of one run."""

import math
from dataclasses import dataclass, field
from typing import Any

from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon.bench._config import BenchmarkConfig, has_arrivals, limits, offered_rate
from asyncmon.bench._saving import Saveable
from asyncmon.bench._text import limits_text, time_text, warning_lines


@dataclass(frozen=True, repr=False)
class ExecutionStats(Saveable):
    """What a run measured. Summaries are in seconds, and hold the calls that succeeded."""

    kind = "run"
    _derived = ("num_iters", "iters_per_second", "goodput", "tokens_per_second", "items_per_second")

    name: str
    run_id: str
    benchmark_config: BenchmarkConfig
    total_time_seconds: float
    latency: Summary
    """From a call's arrival to its end. Without a rate, a call arrives when it begins."""
    queue_time: Summary
    """From arrival to beginning. Empty without a rate."""
    service_time: Summary
    """From beginning to end."""
    num_errors: int
    num_over_limit: int
    """Calls that succeeded, but missed `latency_limit` or an objective."""
    overloaded: bool
    environment: dict[str, Any]
    warnings: dict[str, str]
    """Reasons to distrust the numbers: a code, and a sentence for people."""
    ttft: Summary = field(default_factory=Summary)
    """From a stream's arrival to its first token."""
    itl: Summary = field(default_factory=Summary)
    """The gaps between a stream's chunks, leaving out those without a token."""
    tpot: Summary = field(default_factory=Summary)
    """For each stream of two or more tokens, (latency − ttft) ÷ (tokens − 1)."""
    num_tokens: int = 0
    errors_by_kind: dict[str, int] = field(default_factory=dict)
    """How many calls failed, by the name of the exception's type, commonest first."""
    drain_seconds: float = 0.0
    """The end of the run, in which no more calls arrived and those in flight finished."""
    peak_memory: int | None = None
    """Resident bytes of the processes that made the calls. None in a result of format 1."""
    cpu_time: float | None = None
    """Their CPU seconds in the measured phase. None in a result of format 1."""

    @property
    def num_iters(self) -> int:
        return self.latency.count

    @property
    def iters_per_second(self) -> float:
        return self._per_second(self.num_iters)

    @property
    def goodput(self) -> float | None:
        """Calls a second that succeeded within the objectives; None without any."""
        if not limits(self.benchmark_config):
            return None
        return self._per_second(self.num_iters - self.num_over_limit)

    @property
    def objectives(self) -> dict[str, float]:
        """The limits that goodput is counted by, with `latency_limit` under "latency"."""
        return limits(self.benchmark_config)

    @property
    def offered_rate(self) -> float | None:
        """`rate`, or the mean rate of a list of arrivals. None for back-to-back calls."""
        return offered_rate(self.benchmark_config)

    @property
    def steady_rate(self) -> float:
        """Calls a second without the drain, unless the run was overloaded or mostly drain."""
        keeps_drain = self.overloaded or is_mostly_drain(self)
        seconds = self.total_time_seconds - (0 if keeps_drain else self.drain_seconds)
        return self.num_iters / seconds if seconds else 0.0

    @property
    def steady_goodput(self) -> float | None:
        """The part of `steady_rate` that is within the objectives; None without any."""
        goodput = self.goodput
        return goodput and goodput * self.steady_rate / self.iters_per_second

    @property
    def tokens_per_second(self) -> float:
        return self._per_second(self.num_tokens)

    @property
    def items_per_second(self) -> float | None:
        """Calls a second × `batch_size`; None without that option."""
        size = self.benchmark_config.batch_size
        return size and size * self.iters_per_second

    @property
    def cpu_use(self) -> float | None:
        """How many cores were busy, on average."""
        return None if self.cpu_time is None else self._per_second(self.cpu_time)

    @property
    def latency_avg_ms(self) -> float:
        """torch's figure, wall time × callers ÷ calls. With a rate, the measured mean."""
        if has_arrivals(self.benchmark_config):
            return self.latency.mean * 1e3
        busy = self.total_time_seconds * (self.benchmark_config.num_calling_threads or 1)
        return busy / self.num_iters * 1e3 if self.num_iters else math.nan

    @property
    def profiled(self) -> bool:
        return bool(self.benchmark_config.profiler_output_path)

    def _per_second(self, count: float) -> float:
        return count / self.total_time_seconds if self.total_time_seconds else 0.0

    def __repr__(self) -> str:
        return (
            f"<ExecutionStats {self.name!r}: {self.num_iters} calls, "
            f"{self.iters_per_second:.2f} a second, p50 {time_text(self.latency.quantile(0.5))}>"
        )

    def __str__(self) -> str:
        config, rate = self.benchmark_config, self.iters_per_second
        lines = [
            # These four read as torch's do, for the scripts that parse them.
            f"Average latency per example: {time_text(self.latency_avg_ms / 1e3)}",
            f"Total number of iterations: {self.num_iters}",
            f"Total number of iterations per second (across all threads): {rate:.2f}",
            f"Total time: {time_text(self.total_time_seconds)}",
            f"Latency: {_spread(self.latency)}",
        ]
        if has_arrivals(config):
            lines += [
                f"Queue time: {_spread(self.queue_time)}",
                f"Service time: {_spread(self.service_time)}",
            ]
        streams = {"TTFT": self.ttft, "ITL": self.itl, "TPOT": self.tpot}
        lines += [f"{name}: {_spread(times)}" for name, times in streams.items() if times.count]
        if self.num_tokens:
            lines.append(f"Tokens per second: {self.tokens_per_second:.2f}")
        if config.batch_size:
            lines.append(f"Items per second: {self.items_per_second:.2f}")
        if self.objectives:
            goal = limits_text(self.objectives)
            lines.append(f"Goodput: {self.goodput:.2f} calls a second {goal}")
        if self.peak_memory:
            lines.append(f"Peak memory: {self.peak_memory / 1e6:.0f} MB")
            lines.append(f"CPU use: {self.cpu_use or 0:.2f} cores")
        return "\n".join(lines + warning_lines(self.warnings))


def is_mostly_drain(stats: ExecutionStats) -> bool:
    """Such a run cannot show overload: at a server that batches, its calls all slow down alike."""
    return stats.drain_seconds > stats.total_time_seconds / 2


def _spread(summary: Summary) -> str:
    quantiles = {name: summary.quantile(q) for name, q in QUANTILES.items()}
    values = {"mean": summary.mean, **quantiles, "max": summary.max}
    return ", ".join(f"{name} {time_text(value)}" for name, value in values.items())
