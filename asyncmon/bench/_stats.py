"""The result of one run."""

import math
from dataclasses import dataclass
from typing import Any

from asyncmon._metrics.summary import Summary
from asyncmon.bench._config import BenchmarkConfig
from asyncmon.bench._run import QUANTILES
from asyncmon.bench._saving import Saveable
from asyncmon.bench._text import time_text, warning_lines


@dataclass(frozen=True, repr=False)
class ExecutionStats(Saveable):
    """What a run measured. Summaries are in seconds, and hold the calls that succeeded."""

    kind = "run"
    _derived = ("num_iters", "iters_per_second", "goodput")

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
    overloaded: bool
    environment: dict[str, Any]
    warnings: dict[str, str]
    """Reasons to distrust the numbers: a code, and a sentence for people."""

    @property
    def num_iters(self) -> int:
        return self.latency.count

    @property
    def iters_per_second(self) -> float:
        return self._per_second(self.num_iters)

    @property
    def goodput(self) -> float | None:
        """Calls a second that succeeded within `latency_limit`; None without a limit."""
        if self.benchmark_config.latency_limit is None:
            return None
        return self._per_second(self.num_iters - self.num_over_limit)

    @property
    def latency_avg_ms(self) -> float:
        """torch's figure, wall time × callers ÷ calls. With a rate, the measured mean."""
        if self.benchmark_config.rate is not None:
            return self.latency.mean * 1e3
        busy = self.total_time_seconds * self.benchmark_config.num_calling_threads
        return busy / self.num_iters * 1e3 if self.num_iters else math.nan

    @property
    def profiled(self) -> bool:
        return bool(self.benchmark_config.profiler_output_path)

    def _per_second(self, count: int) -> float:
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
        if config.rate is not None:
            lines += [
                f"Queue time: {_spread(self.queue_time)}",
                f"Service time: {_spread(self.service_time)}",
            ]
        if config.latency_limit is not None:
            limit = time_text(config.latency_limit)
            lines.append(f"Goodput: {self.goodput:.2f} calls a second within {limit}")
        return "\n".join(lines + warning_lines(self.warnings))


def _spread(summary: Summary) -> str:
    quantiles = {name: summary.quantile(q) for name, q in QUANTILES.items()}
    values = {"mean": summary.mean, **quantiles, "max": summary.max}
    return ", ".join(f"{name} {time_text(value)}" for name, value in values.items())
