"""Every rule, worst first. docs/reference/findings.md gives each in words: change both together."""

import numpy as np

from asyncmon.runs._diagnose import (
    endings,
    event_loop,
    failures,
    hiccups,
    memory,
    overheads,
    requests,
    slowness,
    stragglers,
)
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding

RULES: list[Rule] = [
    *endings.RULES,
    *failures.RULES,
    *stragglers.RULES,
    *slowness.RULES,
    *event_loop.RULES,
    *requests.RULES,
    *overheads.RULES,
    *memory.RULES,
    *hiccups.RULES,
]


def diagnose(run: RunFacts) -> list[Finding]:
    with np.errstate(all="ignore"):  # a rule may divide by a count of zero, and gets NaN
        return [finding for rule in RULES for finding in rule(run)]
