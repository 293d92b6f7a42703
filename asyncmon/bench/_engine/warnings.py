"""The reasons to distrust a run's numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from asyncmon._summary.inference import samples_needed
from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon._text.values import counted, duration, format_value
from asyncmon.bench._callers.lengths import Misfits
from asyncmon.bench._callers.totals import CallTotals, RunRecords
from asyncmon.bench._callers.usage import BUSY
from asyncmon.bench._config import MOST_CALLERS, BenchmarkConfig, has_arrivals
from asyncmon.bench._starvation import is_starved, lost_share
from asyncmon.bench._stats import ExecutionStats, is_mostly_drain

_TOLERANCE = 0.1  # A figure may be off by this share without a warning.
_HARMLESS_WAIT = 0.001  # seconds
_CHANCE_QUEUE = 5  # A short run can end with this many calls waiting by bad luck alone.
_BRIEF_RUN = 0.1  # Any shorter, and starting the callers is what keeps the loop busy.
_MOST_KINDS = 5  # of errors that are quoted
_LONGEST_TEMPLATE = 100  # tokens that a server puts ahead of any prompt, and may well cache


@dataclass(frozen=True)
class Evidence:
    """What a run knows besides its stats."""

    total: CallTotals
    callers: int
    last_rates: tuple[float, ...]
    """The throughput in each of the last three intervals."""
    saturated_seconds: float
    """For how long the loop of the task callers was fully busy."""
    uses_torch: bool
    calls_a_server: bool


def is_overloaded(config: BenchmarkConfig, records: RunRecords) -> bool:
    total = records.total
    if not has_arrivals(config) or total.last_due_ns <= records.start_ns:
        return False
    if records.unfinished.keeps_growing():
        return True
    # Or the callers' queue never cleared in the second half of the schedule, and ended long.
    idle = total.last_idle_ns - records.start_ns
    due = total.last_due_ns - records.start_ns
    end = total.last_end_ns - records.start_ns
    unfinished = total.calls * (end - due) / end
    by_chance: float = _CHANCE_QUEUE
    if config.arrivals != "constant":
        # The number of Poisson arrivals strays from its mean by about its square root.
        by_chance = max(by_chance, math.sqrt(total.calls))
    return idle < due / 2 and unfinished > len(records.recorders) + by_chance


def warnings_for(stats: ExecutionStats, evidence: Evidence) -> dict[str, str]:
    """The text of each warning that applies, by its code."""
    warnings = {}
    for code, rule in _RULES.items():
        if text := rule(stats, evidence):
            warnings[code] = text
    return warnings


def _overload(stats: ExecutionStats, evidence: Evidence) -> str | None:
    if not stats.overloaded:
        return None
    if _busy_client(stats, evidence):
        cause = "The limit is this process, whose event loop was fully busy."
    elif not _waited_for_callers(stats, evidence):
        cause = "The calls piled up inside the model. Lower the rate."
    elif stats.benchmark_config.callers != "task" and (stats.cpu_use or 0) >= BUSY:
        cause = (
            f"The callers kept {stats.cpu_use:.1f} cores busy, so the limit is the code that they "
            "run: the model or, if it is on a server, its client."
        )
    else:
        cause = f"{_all_busy(evidence)}, so the limit may be the callers and not the model."
    arrived = f"at {stats.offered_rate:.4g} a second" if stats.offered_rate else "at once"
    return (
        f"Overload: calls arrived {arrived} and were served at {stats.iters_per_second:.4g}. "
        f"The backlog did not clear, so latency would go on growing in a longer run. {cause}"
    )


def _errors(stats: ExecutionStats, evidence: Evidence) -> str | None:
    if not stats.num_errors:
        return None
    parts = []
    for kind, count in stats.errors_by_kind.items():
        text = evidence.total.error_texts.get(kind, kind)
        parts.append(f"{count} × {text}")
    if len(parts) > _MOST_KINDS:
        parts[_MOST_KINDS:] = [f"{len(parts) - _MOST_KINDS} more kinds"]
    return f"{stats.num_errors} of {evidence.total.calls} calls failed: {'; '.join(parts)}"


def _few_samples(stats: ExecutionStats, _: Evidence) -> str | None:
    needs = []
    for name, quantile in QUANTILES.items():
        needed = samples_needed(quantile)
        if stats.num_iters < needed:
            needs.append(f"{name} needs {needed}")
    if not needs:
        return None
    return f"Too few calls for a quantile: there were {stats.num_iters}, and {', '.join(needs)}."


def _unsettled(stats: ExecutionStats, evidence: Evidence) -> str | None:
    # With arrivals, throughput follows them and says nothing about the model.
    if has_arrivals(stats.benchmark_config) or len(evidence.last_rates) < 3:
        return None
    if is_starved([stats]):  # That has a warning of its own, which names the cause.
        return None
    spread = max(evidence.last_rates) / min(evidence.last_rates) - 1
    if spread <= _TOLERANCE:
        return None
    return (
        f"Throughput has not settled: the last three intervals differ by {spread:.0%}. "
        "Warm up for longer, or use a quieter machine."
    )


def _late_generator(stats: ExecutionStats, evidence: Evidence) -> str | None:
    total = evidence.total
    if not has_arrivals(stats.benchmark_config) or evidence.callers == MOST_CALLERS:
        return None
    lateness = stats.latency.mean - total.latency_if_on_time.mean
    # Sending the request and reading the answer each wait about as long for the same loop.
    delay = 3 * lateness if evidence.calls_a_server else lateness
    if not (
        _is_longer(stats.latency, total.latency_if_on_time)
        or _is_much_more(stats.ttft.mean, stats.ttft.mean - delay)
        or total.misses > 2 * total.misses_if_on_time
    ):
        return None
    return (
        f"The load generator ran late: calls began a mean of {duration(lateness)} after their "
        "arrival though a caller was free, and that counts as latency."
    )


def _few_callers(stats: ExecutionStats, evidence: Evidence) -> str | None:
    """Only for tasks, as threads and processes may be what the model runs on."""
    config = stats.benchmark_config
    if config.callers != "task" or _busy_client(stats, evidence):
        return None
    if not _waited_for_callers(stats, evidence):
        return None
    if config.num_calling_threads:
        advice = "If the model can take more calls at once, raise num_calling_threads or pass None."
    else:
        advice = "No run has more."
    return (
        f"{_all_busy(evidence)} when some calls arrived, so those waited before they reached the "
        f"model. {advice}"
    )


def _busy_client(stats: ExecutionStats, evidence: Evidence) -> str | None:
    config = stats.benchmark_config
    calls_compete = has_arrivals(config) or evidence.callers > 1 or evidence.calls_a_server
    if stats.total_time_seconds < _BRIEF_RUN or not calls_compete:
        return None
    if stats.errors_by_kind.get("ClientConnectorError", 0) > stats.num_iters:
        return None  # Calls to a server that is gone fail at once, and that keeps any loop busy.
    share = evidence.saturated_seconds / stats.total_time_seconds
    if share <= _TOLERANCE:
        return None
    return (
        f"The client is the limit: the event loop that makes the calls was fully busy for "
        f"{min(share, 1):.0%} of the run, so the figures include waiting for it. "
        "To measure a server, lower the load or share it among several clients."
    )


def _too_short(stats: ExecutionStats, _: Evidence) -> str | None:
    if stats.overloaded or not is_mostly_drain(stats):
        return None
    return (
        f"Calls went on for {duration(stats.drain_seconds)} after the last arrival, which is most "
        "of the run. It is too short to reach a steady load, or to tell slow calls from overload: "
        "let calls arrive for longer."
    )


def _drain(stats: ExecutionStats, _: Evidence) -> str | None:
    if stats.steady_rate <= stats.iters_per_second * (1 + _TOLERANCE):
        return None
    good = ""
    if stats.goodput is not None:
        good = f", and goodput {stats.steady_goodput:.4g}"
    return (
        f"The rates are over the whole run, whose last {duration(stats.drain_seconds)} only let "
        "the calls in flight finish. That is no shortfall: while calls arrived, the steady rate "
        f"was {stats.steady_rate:.4g} a second{good}."
    )


def _slow_check(stats: ExecutionStats, evidence: Evidence) -> str | None:
    config = stats.benchmark_config
    if evidence.callers == 1 and not has_arrivals(config):  # Its time was taken out of the run's.
        return None
    if not stats.total_time_seconds:
        return None
    threads = 1 if config.callers == "task" else max(evidence.callers, 1)
    seconds_a_thread = evidence.total.check_ns / 1e9 / threads
    share = seconds_a_thread / stats.total_time_seconds
    if share <= _TOLERANCE:
        return None
    return f"check() took {min(share, 1):.0%} of the callers' time, which held up other calls."


def _no_tokens(stats: ExecutionStats, evidence: Evidence) -> str | None:
    silent = stats.num_iters - stats.ttft.count
    if silent and stats.objectives.keys() - {"latency"}:
        return f"{silent} calls streamed no token, so they miss the objectives on TTFT and TPOT."
    if silent and stats.ttft.count:
        return (
            f"{silent} calls streamed no token. They count in the latency and the throughput, "
            "but not in TTFT or TPOT."
        )
    return None


def _guessed_tokens(_: ExecutionStats, evidence: Evidence) -> str | None:
    if not evidence.total.guessed_streams:
        return None
    return (
        f"The server gave no usage for {evidence.total.guessed_streams} calls, so each chunk was "
        "counted as one token. If chunks hold several, TPOT is too high."
    )


def _unknown_tpot(stats: ExecutionStats, evidence: Evidence) -> str | None:
    if not evidence.total.unpaced_streams:
        return None
    text = (
        f"TPOT is unknown for {counted(evidence.total.unpaced_streams, 'call')}: the answer came "
        "in one piece, or the server counted far more tokens than it streamed, as with hidden "
        "reasoning."
    )
    if "tpot" in stats.objectives:
        text += " Such a call misses the objective on TPOT."
    return text


def _input_len(_: ExecutionStats, evidence: Evidence) -> str | None:
    misfits = evidence.total.lengths.input_misfits
    if misfits.got > misfits.asked:
        return _misfit_text(misfits, "prompt", "Its chat template may leave no room for fewer.")
    return _misfit_text(misfits, "prompt", "It may cut a prompt down to its context size.")


def _output_len(_: ExecutionStats, evidence: Evidence) -> str | None:
    misfits = evidence.total.lengths.output_misfits
    if misfits.got > misfits.asked:
        return _misfit_text(misfits, "answer", "It may leave reasoning out of max_tokens.")
    return _misfit_text(misfits, "answer", "It may not take ignore_eos, or its context is full.")


def _misfit_text(misfits: Misfits, noun: str, cause: str) -> str | None:
    if misfits.calls:
        got = format_value(misfits.got / misfits.calls)
        asked = format_value(misfits.asked / misfits.calls)
        return (
            f"By the server's count, {counted(misfits.calls, noun)} had a mean of {got} tokens, "
            f"not the {asked} that were asked for. {cause}"
        )
    if misfits.unchecked:
        return (
            f"The server gave no count of tokens for {counted(misfits.unchecked, noun)}, so the "
            "length may not be the one that was asked for."
        )
    return None


def _prefix_cache(_: ExecutionStats, evidence: Evidence) -> str | None:
    cached = evidence.total.lengths.cached_unasked.mean
    if cached <= _LONGEST_TEMPLATE:
        return None
    return (
        f"The server took a mean of {format_value(cached)} tokens of each prompt from its cache, "
        "which shortens TTFT. It may put a long text of its own ahead of the prompts. To measure "
        "without that help, turn its prefix cache off."
    )


def _cpu_starved(stats: ExecutionStats, _: Evidence) -> str | None:
    if not is_starved([stats]):
        return None
    return (
        f"The benchmark was ready to run and got no core for {lost_share([stats]):.0%} of its "
        "time, so the figures are not the model's alone. Other programs share the machine, or a "
        "container's CPU quota holds it back."
    )


def _oversubscribed(stats: ExecutionStats, evidence: Evidence) -> str | None:
    callers = 1 if stats.benchmark_config.callers == "task" else evidence.callers
    intra_op = stats.environment["intra_op_threads"] if evidence.uses_torch else 1
    if callers * intra_op <= stats.environment["cores"]:
        return None
    return (
        f"Callers × intra-op threads ({callers} × {intra_op}) exceed the "
        f"{stats.environment['cores']} cores, so calls that compute wait for one another."
    )


def _gradients(stats: ExecutionStats, evidence: Evidence) -> str | None:
    if evidence.uses_torch and stats.environment["grad_enabled"]:
        return "Gradients are on. To measure inference, use torch.inference_mode()."
    return None


def _profiled(stats: ExecutionStats, _: Evidence) -> str | None:
    if stats.profiled:
        return "The run was profiled, which slows every operator."
    return None


_RULES: dict[str, Callable[[ExecutionStats, Evidence], str | None]] = {
    "overload": _overload,
    "errors": _errors,
    "cpu_starved": _cpu_starved,
    "busy_client": _busy_client,
    "few_callers": _few_callers,
    "late_generator": _late_generator,
    "too_short": _too_short,
    "drain": _drain,
    "no_tokens": _no_tokens,
    "guessed_tokens": _guessed_tokens,
    "unknown_tpot": _unknown_tpot,
    "input_len": _input_len,
    "output_len": _output_len,
    "prefix_cache": _prefix_cache,
    "slow_check": _slow_check,
    "few_samples": _few_samples,
    "unsettled": _unsettled,
    "oversubscribed": _oversubscribed,
    "gradients": _gradients,
    "profiled": _profiled,
}


def _waited_for_callers(stats: ExecutionStats, evidence: Evidence) -> bool:
    total = evidence.total
    return has_arrivals(stats.benchmark_config) and (
        evidence.callers == MOST_CALLERS
        or _is_longer(total.latency_if_on_time, stats.service_time)
        or total.misses_if_on_time > 2 * total.misses_if_never_queued
    )


def _all_busy(evidence: Evidence) -> str:
    if evidence.callers == 1:
        return "The only caller was busy"
    return f"All {evidence.callers} callers were busy"


def _is_longer(ours: Summary, ideal: Summary) -> bool:
    """Whether the mean, or a quantile that has enough samples, is noticeably above the ideal's."""
    for quantile in QUANTILES.values():
        is_sure = ours.count >= samples_needed(quantile)
        if is_sure and _is_much_more(ours.quantile(quantile), ideal.quantile(quantile)):
            return True
    return _is_much_more(ours.mean, ideal.mean)


def _is_much_more(seconds: float, ideal: float) -> bool:
    return seconds - ideal > max(_HARMLESS_WAIT, _TOLERANCE * seconds)
