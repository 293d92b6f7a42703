"""Which of a run's attempts trained, by the steps that their processes logged."""

import dataclasses
from collections.abc import Iterable, Sequence

from asyncmon.runs._read.attempts import Trails, evaluations_among
from asyncmon.runs._read.series import Process
from asyncmon.runs._read.trail import Trail, joined


def trails_of(processes: Iterable[Process]) -> dict[int, Trails]:
    """The trails of the program's own names, in each attempt."""
    found: dict[int, dict[str, list[Trail]]] = {}
    processes = list(processes)
    led = {process.attempt for process in processes if _can_lead(process)}
    for process in processes:
        by_name = found.setdefault(process.attempt, {})
        follows = process.attempt in led and process.is_helper
        for trail in process.trails.values():
            if follows:  # however often it logs, it does not tell where an attempt began
                trail = dataclasses.replace(trail, points=min(trail.points, 1))
            if trail.is_followed:
                by_name.setdefault(trail.name, []).append(trail)
    attempts = {}
    for attempt, by_name in found.items():
        attempts[attempt] = {name: joined(trails) for name, trails in by_name.items()}
    return attempts


def _can_lead(process: Process) -> bool:
    return not process.is_helper and any(trail.points for trail in process.trails.values())


def training(processes: Sequence[Process]) -> list[Process]:
    """The processes, without the attempts that only evaluated, unless all did."""
    if len({process.attempt for process in processes}) < 2:
        return list(processes)
    evaluations = evaluations_among(trails_of(processes))
    others = [process for process in processes if process.attempt not in evaluations]
    return others or list(processes)
