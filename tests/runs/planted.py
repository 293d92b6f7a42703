"""Simulated jobs, written as the logs that `track` leaves, with troubles planted in them."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import asyncmon as mon

START_NS = 1_767_225_600 * 10**9
GIB = 2**30
STEP, DATA, FORWARD = "train/step", "train/data", "train/forward"
BACKWARD, OPTIMIZER, ALL_REDUCE = "train/backward", "train/optimizer", "train/all_reduce"


def event(name, seconds=0.0, step=None, /, **fields):
    line = {"asyncmon": 1, "event": name, "time_ns": START_NS + round(seconds * 1e9)}
    return line | ({} if step is None else {"step": step}) | fields


def start(seconds=0.0, *, run_id="r", attempt=1, rank=None, **fields):
    usual = {"name": run_id, "config": {}, "host": "node", "pid": 100 + (rank or 0)}
    own = {"run_id": run_id, "attempt": attempt, "rank": rank}
    return event("asyncmon.run.start", seconds, **usual | own | fields)


def end(seconds, step=None, status="ok", **fields):
    return event("asyncmon.run.end", seconds, step, status=status, **fields)


def window(stat, values, step=None, *, span=None, **fields):
    """`span` is its start and end in seconds. Without one, step n takes the second after n."""
    first, last = span or (step or 0, (step or 0) + 1)
    line = event(mon.STAT_EVENT, last, step, stat=stat, start_ns=START_NS + round(first * 1e9))
    if len(values) == 1 and np.isfinite(values[0]):
        return line | {"sample": float(values[0])} | fields
    return line | {"summary": mon.Summary.of(values).to_dict()} | fields


def timer(stat, values, step=None, *, inside=None, children=0.0, **fields):
    """With `inside`, a list of timers, it has a path. `children` is the time of its own."""
    if inside is not None:
        total = float(sum(values))
        path = {"path": [*inside, stat], "count": len(values), "total": total}
        fields["paths"] = [path | {"self_time": total - children}]
    return window(stat, values, step, unit="s", kind="timer", **fields)


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    return path


def paced(folder, seconds, batch=32, *, steps=range(100), attempt=1, status="ok"):
    """An attempt with no noise. `seconds` and `batch` may be functions of the step."""
    now = 1000.0 * attempt
    lines = [start(now, attempt=attempt)]
    for step in steps:
        took, size = (each(step) if callable(each) else each for each in (seconds, batch))
        span = now, now + took
        lines.append(timer(STEP, [took], step, inside=[], span=span))
        lines.append(window("train/samples", [size], step, kind="counter", span=span))
        now += took
    write(Path(folder, f"{attempt}.jsonl"), [*lines, end(now, step, status)])
    return Path(folder)


@dataclass
class Job:
    """Data-parallel training. Each part of a step takes its usual time, with log-normal noise."""

    steps: int = 150
    ranks: int = 1
    parts: dict = field(
        default_factory=lambda: {DATA: 0.006, FORWARD: 0.03, BACKWARD: 0.055, OPTIMIZER: 0.009}
    )
    noise: float = 0.12
    drift: float = 0.0
    """The size of a slow wander in the machine's speed, which makes neighbouring steps alike."""
    warm_up: int = 4
    collective: str | None = BACKWARD
    """The timer in which ranks wait for each other."""
    extra: object = None
    """A function of the part, step and rank that gives more seconds."""
    untimed: object = None
    """A function of the step and rank that gives seconds before the step."""
    chore: tuple | None = None
    """A timer's name, its period and its seconds, for what rank 0 does between steps."""
    memory: object = None
    """A function of the share of the run that is done, and the rank, which gives bytes."""
    actors: tuple = ()
    """The usual seconds of each actor's rollouts."""
    steps_in_window: int = 1
    nested: bool = True
    first_step: int = 0
    began: float = 0.0
    identity: dict = field(default_factory=dict)
    more: object = None
    """A function of the step and rank that gives more lines."""
    ending: object = None
    """A function of the rank that gives its end event's fields, or None for no such event."""

    def run(self, folder, seed=0):
        rng = np.random.default_rng(seed)
        ranks = range(self.ranks)
        own = [rank if self.ranks > 1 else None for rank in ranks]
        size = {"world_size": self.ranks if self.ranks > 1 else None}
        logs = [[start(self.began, rank=each, **size | self.identity)] for each in own]
        clocks, opened = np.full(self.ranks, self.began), np.full(self.ranks, self.began)
        held = [defaultdict(list) for _ in ranks]
        wander = 0.0
        for index in range(self.steps):
            step = self.first_step + index
            wander = 0.9 * wander + rng.normal(0, self.drift * (1 - 0.9**2) ** 0.5)
            clocks += [self.untimed(step, rank) if self.untimed else 0 for rank in ranks]
            spent = self._spent(rng, index, step, np.exp(wander), clocks)
            clocks += (whole := sum(spent.values()) + 2e-4)
            for rank in ranks:
                for name, seconds in (spent | {STEP: whole}).items():
                    held[rank][name].append(seconds[rank])
            if self.chore and step % self.chore[1] == self.chore[1] - 1:
                held[0][self.chore[0]].append(self.chore[2])
                clocks[0] += self.chore[2]
            if index % self.steps_in_window == self.steps_in_window - 1:
                for rank in ranks:
                    span = opened[rank], clocks[rank]
                    logs[rank] += self._windows(rng, held[rank], step, rank, span)
                    held[rank].clear()
                opened = clocks.copy()
        for rank, lines in enumerate(logs):
            if (fields := self.ending(rank) if self.ending else {}) is not None:
                lines.append(end(clocks[rank] + fields.pop("later", 0), step, **fields))
            write(Path(folder, f"{self.identity.get('attempt', 1)}-{rank}.jsonl"), lines)
        return Path(folder)

    def _spent(self, rng, index, step, speed, clocks):
        cold = 1 + 40 * (index == 0) + 2 * (index < self.warm_up)
        spent = {}
        for name, usual in self.parts.items():
            seconds = usual * speed * rng.lognormal(0, self.noise, self.ranks)
            seconds *= cold if name in (DATA, FORWARD) else 1
            if self.extra:
                seconds += [self.extra(name, step, rank) for rank in range(self.ranks)]
            spent[name] = seconds
            if name == self.collective:
                arrived = clocks + sum(spent.values())
                spent[name] = seconds + arrived.max() - arrived
        return spent

    def _windows(self, rng, held, step, rank, span):
        common = {"span": span} | ({"rank": rank} if self.ranks > 1 else {})
        lines = []
        for name, values in held.items():
            inside = ([STEP] if name in self.parts else []) if self.nested else None
            children = sum(sum(held[part]) for part in self.parts) if name == STEP else 0
            lines.append(timer(name, values, step, inside=inside, children=children, **common))
        for actor, usual in enumerate(self.actors):
            values = usual * rng.lognormal(0, 0.4, 1 + rng.poisson(0.03 / usual))
            lines.append(timer("rollout", values, step, labels={"actor": str(actor)}, **common))
        loss = 0.3 + 2 / (1 + step / 30) + rng.normal(0, 0.04)
        lines.append(window("loss", [loss], step, **common))
        tokens = [4096 * self.steps_in_window]
        lines.append(window("train/tokens", tokens, step, kind="counter", **common))
        if self.memory:
            used = self.memory((step - self.first_step) / self.steps, rank) * rng.normal(1, 0.004)
            gauge = {"kind": "gauge", "unit": "By"} | common
            lines.append(window("process/memory", [used], step, **gauge))
            lines.append(window("process/memory_limit", [16 * GIB], step, **gauge))
        return lines + (self.more(step, rank, span) if self.more else [])
