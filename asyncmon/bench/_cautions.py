"""The reasons to distrust a run's numbers."""

import math
from collections.abc import Iterator, Sequence

from asyncmon._metrics.summary import Summary
from asyncmon.bench._config import BenchmarkConfig
from asyncmon.bench._inference import samples_needed
from asyncmon.bench._run import QUANTILES
from asyncmon.bench._stats import ExecutionStats
from asyncmon.bench._tally import Tally
from asyncmon.bench._text import time_text

_TOLERANCE = 0.1
_HARMLESS_LATENESS = 0.001
_CHANCE_QUEUE = 5  # A short run can end with this many calls waiting by bad luck alone.


def is_overloaded(config: BenchmarkConfig, total: Tally, start_ns: int) -> bool:
    """Whether the queue never cleared in the second half of the schedule, and ended long."""
    if config.rate is None or not total.calls:
        return False
    idle, due, end = (
        ns - start_ns for ns in (total.last_idle_ns, total.last_due_ns, total.last_end_ns)
    )
    unfinished = total.calls * (end - due) / end
    # The number of Poisson arrivals strays from its mean by about its square root.
    by_chance = max(_CHANCE_QUEUE, math.sqrt(total.calls) if config.arrivals == "poisson" else 0)
    return idle < due / 2 and unfinished > config.num_calling_threads + by_chance


def cautions(
    stats: ExecutionStats,
    *,
    uses_torch: bool,
    last_rates: Sequence[float],
    lateness: Summary,
    first_error: str | None,
) -> Iterator[tuple[str, str]]:
    """Each warning's code and text."""
    config, environment, count = stats.benchmark_config, stats.environment, stats.num_iters
    if stats.overloaded:
        text = (
            f"Overload: calls arrived at {config.rate:g} a second and were served at "
            f"{stats.iters_per_second:.4g}. The queue did not clear, so latency would go on "
            "growing in a longer run. Lower the rate."
        )
        yield "overload", text

    if stats.num_errors:
        total = count + stats.num_errors
        yield "errors", f"{stats.num_errors} of {total} calls failed, such as: {first_error}"

    if thin := [(n, samples_needed(q)) for n, q in QUANTILES.items() if count < samples_needed(q)]:
        needs = ", ".join(f"{name} needs {needed}" for name, needed in thin)
        yield "few_samples", f"Too few calls for a quantile: there were {count}, and {needs}."

    # With a rate, throughput follows the arrivals and says nothing about the model.
    if config.rate is None and len(last_rates) == 3:
        spread = max(last_rates) / min(last_rates) - 1
        if spread > _TOLERANCE:
            text = (
                f"Throughput has not settled: the last three intervals differ by {spread:.0%}. "
                "Warm up for longer, or use a quieter machine."
            )
            yield "unsettled", text

    late = lateness.quantile(0.99)
    if late > _HARMLESS_LATENESS and late > _TOLERANCE * stats.latency.quantile(0.99):
        text = (
            f"The load generator ran late: free callers began up to {time_text(lateness.max)} "
            "after an arrival, and that counts as latency."
        )
        yield "late_generator", text

    callers = 1 if config.callers == "task" else config.num_calling_threads
    intra_op = environment["intra_op_threads"] if uses_torch else 1
    if callers * intra_op > environment["cores"]:
        text = (
            f"Callers × intra-op threads ({callers} × {intra_op}) exceed the "
            f"{environment['cores']} cores, so calls that compute wait for one another."
        )
        yield "oversubscribed", text

    if uses_torch and environment["grad_enabled"]:
        yield "gradients", "Gradients are on. To measure inference, use torch.inference_mode()."

    if stats.profiled:
        yield "profiled", "The run was profiled, which slows every operator."
