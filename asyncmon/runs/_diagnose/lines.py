"""The line behind a finding that the timers have made."""

from dataclasses import replace

from asyncmon._sites.waits import is_in_loader
from asyncmon._text.values import duration
from asyncmon.runs._diagnose.bottleneck import described, doing
from asyncmon.runs._diagnose.facts import RunFacts
from asyncmon.runs._diagnose.finding import Finding, at
from asyncmon.runs._lines.causes import blame_in_steps, blame_of, excess_of, growth, main_culprit
from asyncmon.runs._lines.following import Cause
from asyncmon.runs._lines.in_steps import InSteps, steps_in

_FEWEST_SECONDS = 0.1  # of samples at a line
_LEAST_EXCESS = 0.05  # of a rank's time
_LEAST_OF_GROWTH = 1 / 3


def with_input_line(finding: Finding, run: RunFacts) -> Finding:
    lead = run.job.lead
    blame = blame_of(lead.scenes, lambda stack: stack.timer == finding.stat) if lead else {}
    culprit = main_culprit(blame)
    if culprit is None or culprit.seconds < _FEWEST_SECONDS:
        return finding
    who = "The loader's workers spend" if is_in_loader(culprit.cause.stack) else "It spends"
    share = culprit.seconds / sum(blame.values())
    return _with(finding, culprit.cause, f"{who} {share:.0%} of that {doing(culprit.cause)}.")


def with_ranks_line(finding: Finding, run: RunFacts) -> Finding:
    slow = run.job.ranks.get(finding.rank)
    others = [profile for profile in run.job.ranks.values() if profile is not slow]
    if slow is None or not others:
        return finding
    usual = run.job.lead if run.job.lead in others else others[0]
    assert usual is not None
    excess = excess_of(slow, usual)
    if not excess or excess[0].seconds < _LEAST_EXCESS:
        return finding
    cause, share = excess[0]
    return _with(finding, cause, f"It spends {share:.0%} more of its time {doing(cause)}.")


def with_grown_line(
    finding: Finding, run: RunFacts, timer: str | None, seconds_a_step: float
) -> Finding:
    """`seconds_a_step` is by how much the steps have grown, by their `timer` or else the clock."""
    if run.job.lead is None:
        return finding
    steps = InSteps(run.job.lead, timer)
    count = len(steps.groups)
    if count < 2:
        return finding
    third = max(count // 3, 1)
    early = steps.groups[:third]
    late = steps.groups[-third - 1 :] if count > 3 else steps.groups[-1:]
    before = blame_in_steps(steps, early)
    after = blame_in_steps(steps, late)
    grown = growth(before, steps_in(early), after, steps_in(late))
    if not grown or grown[0].seconds < _LEAST_OF_GROWTH * seconds_a_step:
        return finding
    cause, seconds = grown[0]
    sentence = f"The line that grew most is {described(cause)}, by about {duration(seconds)}."
    return _with(finding, cause, sentence)


def _with(finding: Finding, cause: Cause, sentence: str) -> Finding:
    """The sentence goes after the first, which has the evidence."""
    evidence, _, advice = finding.message.partition(". ")
    return replace(finding, message=f"{evidence}. {sentence} {advice}", **at(cause.place))
