"""The result of one run, and the sections of its report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon._text.plain import as_text
from asyncmon._text.sections import Paragraph, Section, Sentence, TextTable, Tone, as_warnings
from asyncmon._text.values import counted, duration, format_value, memory
from asyncmon.bench._config import BenchmarkConfig, has_arrivals, limits, offered_rate
from asyncmon.bench._saving import Saveable

TIMES = ("mean", "min", *QUANTILES, "max")


@dataclass(frozen=True, repr=False)
class ExecutionStats(Saveable):
    """What a run measured. Summaries are in seconds, and hold the calls that succeeded."""

    kind = "run"
    _derived = (
        *("num_iters", "iters_per_second", "goodput", "items_per_second"),
        *("tokens_per_second", "input_tokens_per_second"),
    )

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
    """For each stream of two or more tokens, (latency − ttft) ÷ (streamed tokens − 1)."""
    num_tokens: int = 0
    errors_by_kind: dict[str, int] = field(default_factory=dict)
    """How many calls failed, by the name of the exception's type, commonest first."""
    drain_seconds: float = 0.0
    """The end of the run, in which no more calls arrived and those in flight finished."""
    peak_memory: int | None = None
    """Resident bytes of the processes that made the calls. None in a result of format 1."""
    cpu_time: float | None = None
    """Their CPU seconds in the measured phase. None in a result of format 1."""
    core_wait: float = 0.0
    """The seconds for which their threads were ready and got no core. Only Linux tells."""
    num_input_tokens: int = 0
    """In the prompts, by an LLM server's own count."""
    num_cached_tokens: int | None = None
    """Those of them that came from its prefix cache. None if it does not tell."""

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
        seconds = self.total_time_seconds
        if not (self.overloaded or is_mostly_drain(self)):
            seconds -= self.drain_seconds
        return self.num_iters / seconds if seconds else 0.0

    @property
    def steady_goodput(self) -> float | None:
        """The part of `steady_rate` that is within the objectives; None without any."""
        goodput = self.goodput
        if not goodput:
            return goodput
        return goodput * self.steady_rate / self.iters_per_second

    @property
    def tokens_per_second(self) -> float:
        return self._per_second(self.num_tokens)

    @property
    def input_tokens_per_second(self) -> float:
        return self._per_second(self.num_input_tokens)

    @property
    def items_per_second(self) -> float | None:
        """Calls a second × `batch_size`; None without that option."""
        size = self.benchmark_config.batch_size
        return None if size is None else size * self.iters_per_second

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
            f"{self.iters_per_second:.2f} a second, p50 {duration(self.latency.quantile(0.5))}>"
        )

    def __str__(self) -> str:
        return f"{_torchs_lines(self)}\n\n{as_text(run_sections(self))}"


def is_mostly_drain(stats: ExecutionStats) -> bool:
    """Such a run cannot show overload: at a server that batches, its calls all slow down alike."""
    return stats.drain_seconds > stats.total_time_seconds / 2


def _torchs_lines(stats: ExecutionStats) -> str:
    """The four lines that torch prints, to the letter, for the scripts that parse them."""

    def spelled(seconds: float) -> str:
        if math.isnan(seconds):
            return "n/a"
        if seconds >= 1:
            return f"{seconds:.3f}s"
        if seconds >= 1e-3:
            return f"{seconds / 1e-3:.3f}ms"
        return f"{seconds * 1e6:.3f}us"

    rate = stats.iters_per_second
    return (
        f"Average latency per example: {spelled(stats.latency_avg_ms / 1e3)}\n"
        f"Total number of iterations: {stats.num_iters}\n"
        f"Total number of iterations per second (across all threads): {rate:.2f}\n"
        f"Total time: {spelled(stats.total_time_seconds)}"
    )


def run_sections(run: ExecutionStats) -> list[Section]:
    return [
        opening(_speed(run), _facts(run), run),
        _times_table(run),
        Paragraph(as_warnings(run.warnings.values())),
    ]


def opening(
    verdict: str, facts: list[str], run: ExecutionStats, tone: Tone | None = None
) -> Paragraph:
    """How every result's report begins. Its last line tells of the machine that `run` ran on."""
    sentences = [Sentence(verdict, "heading", tone=tone), *map(Sentence, facts)]
    if machine := _machine(run.environment):
        sentences.append(Sentence(machine, tone="faint"))
    return Paragraph(sentences)


def time_cells(times: Summary) -> list[str]:
    """A cell for each of `TIMES`."""
    quantiles = map(times.quantile, QUANTILES.values())
    return [duration(seconds) for seconds in (times.mean, times.min, *quantiles, times.max)]


def callers_text(run: ExecutionStats) -> str:
    config = run.benchmark_config
    if config.num_calling_threads is None:
        return "as many callers as needed"
    return counted(config.num_calling_threads, f"{config.callers} caller")


def objectives_text(run: ExecutionStats) -> str:
    objectives = run.objectives
    if objectives.keys() == {"latency"}:
        return f"within {duration(objectives['latency'])}"
    named = [f"{name} {duration(limit)}" for name, limit in objectives.items()]
    return f"within {', '.join(named)}"


def _speed(run: ExecutionStats) -> str:
    speed = f"{run.name}: {format_value(run.iters_per_second)} calls a second"
    if run.items_per_second:
        speed += f", {format_value(run.items_per_second)} items a second"
    if run.num_tokens:
        speed += f", {format_value(run.tokens_per_second)} tokens a second"
    if run.num_input_tokens:
        speed += f" out, {format_value(run.input_tokens_per_second)} in"
    return speed


def _facts(run: ExecutionStats) -> list[str]:
    length = f"{counted(run.num_iters, 'call')} in {duration(run.total_time_seconds)}"
    if run.num_errors:
        length += f" and {run.num_errors:,} that failed"
    facts = [f"{length}, {callers_text(run)}, {_arrivals_text(run)}"]
    facts += lengths_facts([run])
    if run.objectives:
        facts.append(f"Goodput: {format_value(run.goodput)} calls a second {objectives_text(run)}")
    if run.peak_memory:
        facts.append(f"Peak memory {memory(run.peak_memory)}, CPU {run.cpu_use or 0:.0%} of a core")
    return facts


def lengths_facts(runs: Sequence[ExecutionStats]) -> list[str]:
    """A line on the tokens of a mean call, if an LLM server counted them."""
    calls = sum(run.num_iters for run in runs)
    inputs = sum(run.num_input_tokens for run in runs)
    if not inputs or any("guessed_tokens" in run.warnings for run in runs):  # not of all calls
        return []
    outputs = sum(run.num_tokens for run in runs)
    text = f"Tokens a call: {format_value(inputs / calls)} in"
    cached = [run.num_cached_tokens for run in runs if run.num_cached_tokens is not None]
    if cached:
        text += f" ({format_value(sum(cached) / calls)} from the server's cache)"
    return [f"{text}, {format_value(outputs / calls)} out"]


def _arrivals_text(run: ExecutionStats) -> str:
    arrivals = run.benchmark_config.arrivals
    is_listed = not isinstance(arrivals, str)
    if not run.offered_rate:
        return "listed arrivals" if is_listed else "back to back"
    rate = format_value(run.offered_rate)
    if is_listed:
        return f"listed arrivals at a mean of {rate} a second"
    return f"{rate} {arrivals} arrivals a second"


def _machine(environment: dict[str, Any]) -> str:
    """A saved result may lack any of these keys."""
    facts = []
    if device := environment.get("accelerator") or environment.get("cpu"):
        facts.append(str(device))
    if cores := environment.get("cores"):
        facts.append(counted(cores, "core"))
    if python := environment.get("python"):
        has_gil = environment.get("gil", True)
        facts.append(f"Python {python}" if has_gil else f"Python {python} without the GIL")
    if torch := environment.get("torch"):
        facts.append(f"torch {torch}")
    if threads := environment.get("intra_op_threads"):
        facts.append(counted(threads, "intra-op thread"))
    return ", ".join(facts)


def _times_table(run: ExecutionStats) -> TextTable:
    parts = {"latency": run.latency}
    if run.queue_time.count:
        parts["queue time"] = run.queue_time
        parts["service time"] = run.service_time
    streams = {"ttft": run.ttft, "tpot": run.tpot, "itl": run.itl}
    parts |= {name: times for name, times in streams.items() if times.count}
    rows = [[name, *time_cells(times)] for name, times in parts.items()]
    return TextTable("", TIMES, rows, spare=["min", "p90"])
