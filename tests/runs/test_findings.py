"""Every planted trouble is named, with its timer or rank, and no healthy run gets a finding."""

import math
import os

import pytest

from asyncmon import runs
from tests.runs.planted import (
    ALL_REDUCE,
    BACKWARD,
    DATA,
    FORWARD,
    GIB,
    OPTIMIZER,
    STEP,
    Job,
    end,
    event,
    start,
    timer,
    window,
    write,
)

SEEDS = range(int(os.environ.get("ASYNCMON_SEEDS", "5")))
WITH_ALL_REDUCE = {DATA: 0.006, FORWARD: 0.03, BACKWARD: 0.05, ALL_REDUCE: 0.004, OPTIMIZER: 0.009}
OWN_NAMES = {"prepare": 0.01, "model": 0.07, "exchange": 0.005}


def slower(part, seconds, *, rank=None, every=1, since=0):
    def extra(name, step, own_rank):
        is_hit = name == part and rank in (None, own_rank) and step >= since
        return seconds * (is_hit and step % every == every - 1)

    return extra


def at(wanted_step, wanted_rank, make):
    return lambda step, rank, span: (
        [make(step, span)] * ((step, rank) == (wanted_step, wanted_rank))
    )


def ending(wanted_rank, fields):
    return lambda rank: (fields and dict(fields)) if rank == wanted_rank else {}


def report(name, **fields):
    return lambda step, span: event(name, span[1], step, **fields)


HEALTHY = {
    "one process": Job(),
    "short": Job(steps=12),
    "long": Job(steps=600),
    "very noisy": Job(noise=0.5),
    "a long warm-up": Job(warm_up=35),
    "a wandering machine": Job(steps=300, drift=0.05),
    "two ranks": Job(ranks=2),
    "two noisy ranks, briefly": Job(ranks=2, noise=0.5, steps=30),
    "eight ranks": Job(ranks=8, steps=50, noise=0.25),
    "ranks with a timed collective": Job(80, 4, WITH_ALL_REDUCE, collective=ALL_REDUCE),
    "ranks that never wait": Job(steps=80, ranks=3, collective=None),
    "a rank that is 4% slower": Job(80, 4, extra=slower(FORWARD, 0.004, rank=2)),
    "a rank that is quicker": Job(80, 4, extra=lambda n, s, r: 0.03 * (n == FORWARD and r != 1)),
    "checkpoints on rank 0": Job(steps=100, ranks=3, chore=("train/checkpoint", 20, 1.5)),
    "evaluation on rank 0": Job(ranks=2, chore=("train/eval", 10, 0.5)),
    "the same, without nesting": Job(ranks=2, chore=("train/eval", 10, 0.5), nested=False),
    "one hiccup": Job(ranks=2, extra=lambda n, s, r: 20 * ((n, s, r) == (DATA, 140, 1))),
    "one hiccup, alone": Job(extra=lambda n, s, r: 20 * ((n, s) == (DATA, 140))),
    "an optimizer step in every fourth": Job(extra=slower(OPTIMIZER, 0.1, every=4)),
    "input at 15%": Job(extra=slower(DATA, 0.011)),
    "getting quicker": Job(
        extra=lambda name, step, rank: (name == FORWARD) * 0.1 / (1 + step / 20)
    ),
    "windows of many steps": Job(steps=300, ranks=2, steps_in_window=25),
    "a single window": Job(steps=100, steps_in_window=100, warm_up=1),
    "steps of microseconds": Job(parts={DATA: 5e-5, FORWARD: 5e-5}, noise=0.5),
    "flat memory": Job(memory=lambda done, rank: 4 * GIB),
    "a cache that fills": Job(memory=lambda done, rank: GIB * (6 - 4 * math.exp(-5 * done))),
    "memory that is freed in turns": Job(memory=lambda done, rank: GIB * (2 + done * 7 % 1)),
    "one late allocation": Job(memory=lambda done, rank: GIB * (2 + (done > 0.8))),
    "alike actors": Job(steps=60, actors=(0.02, 0.021, 0.019, 0.022, 0.02)),
    "actors, of which one is quick": Job(steps=60, actors=(0.02, 0.005, 0.02)),
}

OUT_OF_MEMORY = {"status": "failed", "error": "MemoryError: 2 GiB", "file": "/a/b.py", "line": 8}
STALL = {"timer": DATA, "age": 31.0, "file": "/src/loader.py", "line": 40}

# Each job, and the code, stat and rank of its one finding.
TROUBLED = {
    "slow input": (Job(extra=slower(DATA, 0.05)), "input_bound", DATA, None),
    "slow input on all ranks": (Job(60, 4, extra=slower(DATA, 0.06)), "input_bound", DATA, None),
    "slow input every 8 steps": (Job(extra=slower(DATA, 0.5, every=8)), "input_bound", DATA, None),
    "slow input, in long windows": (
        Job(steps=200, steps_in_window=50, extra=slower(DATA, 0.06), nested=False),
        *("input_bound", DATA, None),
    ),
    "a slow rank of 2": (Job(80, 2, extra=slower(FORWARD, 0.025, rank=1)), "straggler", FORWARD, 1),
    "a slow rank of 8": (Job(50, 8, extra=slower(FORWARD, 0.03, rank=5)), "straggler", FORWARD, 5),
    "a rank's slow disk": (Job(60, 4, extra=slower(DATA, 0.08, rank=0)), "straggler", DATA, 0),
    "a rank that is slow every 10 steps": (
        Job(100, 3, extra=slower(FORWARD, 0.4, rank=2, every=10)),
        *("straggler", FORWARD, 2),
    ),
    "a slow rank, without nesting": (
        Job(80, 2, extra=slower(DATA, 0.03, rank=0), nested=False),
        *("straggler", DATA, 0),
    ),
    "a slow backward beside a timed collective": (
        Job(60, 4, WITH_ALL_REDUCE, collective=ALL_REDUCE, extra=slower(BACKWARD, 0.03, rank=3)),
        *("straggler", BACKWARD, 3),
    ),
    "a rank that is slow outside any timer": (
        Job(60, 4, WITH_ALL_REDUCE, collective=ALL_REDUCE, untimed=lambda s, r: 0.04 * (r == 1)),
        *("straggler", ALL_REDUCE, 1),
    ),
    "the same, of 2 and without nesting": (
        Job(80, 2, untimed=lambda step, rank: 0.04 * (rank == 1), nested=False),
        *("straggler", BACKWARD, 1),
    ),
    "a slow rank that nobody waits for": (
        Job(60, 3, collective=None, extra=slower(BACKWARD, 0.04, rank=1)),
        *("straggler", BACKWARD, 1),
    ),
    "a slow rank among timers of other names": (
        Job(60, 4, OWN_NAMES, collective="exchange", extra=slower("model", 0.03, rank=2)),
        *("straggler", "model", 2),
    ),
    "a slow actor": (Job(60, actors=(0.02, 0.02, 0.05, 0.02)), "straggler", "rollout", None),
    "steps that grow": (
        Job(extra=lambda name, step, rank: (name == OPTIMIZER) * step * 4e-4),
        *("slowdown", OPTIMIZER, None),
    ),
    "steps that jump": (Job(extra=slower(FORWARD, 0.04, since=90)), "slowdown", FORWARD, None),
    "pauses that begin midway": (
        Job(steps=300, extra=slower(BACKWARD, 0.3, every=5, since=150)),
        *("slowdown", BACKWARD, None),
    ),
    "a leak": (
        Job(memory=lambda done, rank: GIB * (2 + done)),
        *("memory_growth", "process/memory", None),
    ),
    "a leak on one rank, under a saw": (
        Job(80, 3, memory=lambda done, rank: GIB * (2 + done * 9 % 1 / 2 + 2 * done * (rank == 2))),
        *("memory_growth", "process/memory", 2),
    ),
    "an exception": (Job(40, 3, ending=ending(1, OUT_OF_MEMORY)), "failed", None, 1),
    "SIGKILL": (Job(40, 3, ending=ending(2, None)), "unfinished", None, 2),
    "SIGTERM": (
        Job(40, 3, ending=ending(0, {"status": "terminated", "signal": "SIGTERM"})),
        *("terminated", None, 0),
    ),
    "a stall": (Job(40, 2, more=at(20, 1, report("asyncmon.stall", **STALL))), "stall", DATA, 1),
    "a blocked loop": (
        Job(40, 2, more=at(20, 0, report("asyncmon.loop.blocked", age=1.5))),
        *("loop_blocked", None, 0),
    ),
    "errors": (
        Job(40, 2, more=at(9, 1, lambda s, span: timer("db", [1], s, errors={"OSError": 1}))),
        *("errors", "db", 1),
    ),
    "NaN": (
        Job(40, 2, more=at(33, 1, lambda step, span: window("norm", [math.nan], step))),
        *("nonfinite", "norm", 1),
    ),
    "drops": (
        Job(40, more=at(9, 0, report("asyncmon.dropped", handler="JsonlSink", count=7))),
        *("dropped", None, None),
    ),
}


def findings(job, folder, seed=0):
    return runs.load(job.run(folder / str(seed), seed)).findings


@pytest.mark.parametrize("shape", HEALTHY)
def test_a_healthy_run_has_no_finding(shape, tmp_path):
    assert [each for seed in SEEDS[::3] for each in findings(HEALTHY[shape], tmp_path, seed)] == []


@pytest.mark.parametrize("trouble", TROUBLED)
def test_a_planted_trouble_is_the_one_finding(trouble, tmp_path):
    job, *planted = TROUBLED[trouble]
    for seed in SEEDS:
        found = findings(job, tmp_path, seed)
        assert [[each.code, each.stat, each.rank] for each in found] == [planted], (seed, found)


@pytest.mark.parametrize(
    ("trouble", "evidence"),
    [
        ("slow input", "train/data takes 38% of each step (56.1 ms of 150 ms)"),
        ("slow input every 8 steps", "mostly in 1 wait of 8, of about 4"),
        ("a slow rank of 8", "waits least in train/backward"),
        ("a slow actor", "actor=2 is the slowest of 4"),
        ("steps that jump", "train/forward grew by 4"),
        ("a leak", "would reach the limit of 16.0 GiB in 3."),
        ("an exception", "Rank 1 failed at step 39: MemoryError: 2 GiB, b.py:8. Try a smaller"),
        ("SIGKILL", "Rank 2 left no end event and no state: killed, crashed or still running."),
        ("SIGTERM", "Rank 0 was stopped by SIGTERM at step 39."),
        ("a stall", "for over 31.0 s, at loader.py:40 on rank 1, after step 20. It never ended."),
        ("errors", "db raised in 1 of 1 block (100.0%) on rank 1: 1 OSError."),
        ("NaN", "first at step 33 on rank 1"),
        ("drops", "JsonlSink dropped 7 events"),
    ],
)
def test_a_finding_gives_its_evidence(trouble, evidence, tmp_path):
    [finding] = findings(TROUBLED[trouble][0], tmp_path)
    assert evidence in finding.message


def test_the_straggler_is_the_rank_that_cost_most_not_most_often(tmp_path):
    rare, often = slower(FORWARD, 1.3, rank=1, every=10), slower(FORWARD, 0.02, rank=2)
    job = Job(100, 4, extra=lambda *where: rare(*where) + often(*where))
    run = runs.load(job.run(tmp_path))
    assert [(each.code, each.rank) for each in run.findings] == [("straggler", 1)]
    assert {row["name"]: row["slowest_rank"] for row in run.to_dict()["stats"]}[FORWARD] == 1


@pytest.mark.parametrize("has_parts", [True, False])
def test_a_stragglers_times_are_said_to_be_without_its_inner_timers(tmp_path, has_parts):
    for rank, own in enumerate((0.01, 0.05, 0.01)):
        inner = 0.06 - own if has_parts else 0
        lines = [start(rank=rank, world_size=3)]
        for step in range(40):
            lines.append(timer(STEP, [own + inner], step, inside=[], children=inner))
            if has_parts:
                lines.append(timer(BACKWARD, [inner], step, inside=[STEP]))
        write(tmp_path / f"{rank}.jsonl", [*lines, end(41, 39)])
    [finding] = runs.load(tmp_path).findings
    part = " outside its inner timers" if has_parts else ""
    assert f"its train/step takes 50.0 ms{part} against 10.0 ms" in finding.message


@pytest.mark.parametrize(
    ("owner", "advice"),
    [
        ("handler JsonlSink", "Raise its capacity"),
        ("handler ProcessLog", "Log fewer events"),
        ("merge_ranks", "See the job's warnings"),
    ],
)
def test_only_what_has_a_capacity_is_told_to_raise_it(tmp_path, owner, advice):
    dropped = event("asyncmon.dropped", 1, handler=owner, count=5)
    [finding] = runs.load(write(tmp_path / "a.jsonl", [start(), dropped, end(2)])).findings
    assert finding.message.startswith(f"There are gaps, as {owner} dropped 5 events. {advice}")


def test_the_first_failure_comes_first_and_its_error_is_told_once(tmp_path):
    def ends(rank):
        lost = {"status": "failed", "error": "RuntimeError: connection reset", "later": 1}
        return [lost, dict(lost), {"status": "terminated", "signal": "SIGTERM"}, OUT_OF_MEMORY][
            rank
        ]

    raised = at(39, 3, lambda step, span: timer("db", [1], step, errors={"MemoryError": 1}))
    run = runs.load(Job(40, 4, ending=ends, more=raised).run(tmp_path))
    found = [(each.code, each.rank) for each in run.findings]
    assert found == [("failed", 3), ("failed", 0), ("terminated", 2)]
    assert run.findings[1].message.startswith("Ranks 0 and 1 failed at step 39")
    assert str(run).startswith("r: failed at step 39 on rank 3 (MemoryError: 2 GiB, b.py:8)\n")


def test_a_rank_that_had_ended_is_named_to_those_that_lost_it(tmp_path):
    lost = {"status": "failed", "error": "RuntimeError: Connection reset by peer", "later": 1}
    run = runs.load(Job(10, 2, ending=[{"status": "ok"}, lost].__getitem__).run(tmp_path))
    assert "Rank 0 had already ended at step 9" in run.findings[0].message


def test_a_preempted_rank_is_named_before_those_that_lost_it(tmp_path):
    lost = {"status": "failed", "error": "RuntimeError: Connection closed by peer", "later": 1}
    signalled = {"status": "terminated", "signal": "SIGTERM"}
    ends = [lost, signalled, signalled | {"later": 2}]
    run = runs.load(Job(10, 3, ending=ends.__getitem__).run(tmp_path))
    found = [(each.code, each.rank) for each in run.findings]
    assert found == [("terminated", 1), ("failed", 0), ("terminated", 2)]
    assert run.findings[0].message == "Rank 1 was stopped by SIGTERM at step 9."
    assert "losing rank 1" in run.findings[1].message
    assert "see rank 1" in run.findings[2].message
    assert str(run).startswith("r: failed at step 9 on rank 0, having lost rank 1 to SIGTERM\n")


def test_a_slowdown_between_the_steps_is_found(tmp_path):
    [finding] = findings(Job(untimed=lambda step, rank: step / 1000), tmp_path)
    assert (finding.code, finding.stat) == ("slowdown", None)
    assert "outside train/step" in finding.message


def test_a_killed_rank_is_named_before_those_that_lost_it_and_waited(tmp_path):
    """The others wait out a time-out in their last backward, which must not make them slow."""

    def ends(rank):
        error = f"RuntimeError: Connection closed by peer [127.0.0.1]:{5000 + rank}"
        return None if rank == 1 else {"status": "failed", "error": error, "later": 600}

    def waited(step, rank, span):
        late = timer(BACKWARD, [600], step, inside=[STEP], span=(span[1], span[1] + 600), rank=rank)
        return [late] * (step == 49 and rank != 1)

    for ranks in (2, 3):
        job = Job(50, ranks, extra=slower(DATA, 0.03, rank=1), ending=ends, more=waited)
        run = runs.load(job.run(tmp_path / str(ranks)))
        found = [(each.code, each.rank) for each in run.findings]
        assert [code for code, _ in found] == ["unfinished", "failed", "straggler"]
        assert (found[0][1], found[2][1]) == (1, 1)
        assert run.to_dict()["ending"].endswith("having lost rank 1")


def loop(tmp_path, *, data, step, wall, more=lambda n: ()):
    """A loop that loads its batches outside the step's timer."""
    lines = [start()]
    for n in range(40):
        span = n * wall, (n + 1) * wall
        lines += [timer(DATA, [data], n, inside=[], span=span), *more(n)]
        lines += [timer(STEP, [step], n, inside=[], span=span)]
    return runs.load(write(tmp_path / "log.jsonl", [*lines, end(40 * wall, 39)]))


def test_input_that_is_timed_before_the_step_counts_with_it(tmp_path):
    def queue(step):
        return [window("queue", [0 if step % 10 else 2], step, kind="gauge")]

    [finding] = loop(tmp_path, data=0.3, step=0.1, wall=0.4, more=queue).findings
    assert "takes 75% of each step (300 ms of 400 ms), and queue is empty 90%" in finding.message


def test_input_that_loads_during_the_step_keeps_nobody_waiting(tmp_path):
    assert loop(tmp_path, data=0.09, step=0.1, wall=0.101).findings == []


def test_the_end_of_an_epoch_is_no_error(tmp_path):
    def exhausted(step):
        return [timer("next", [0.0], step, errors={"StopIteration": 1})]

    assert loop(tmp_path, data=0, step=0.1, wall=0.1, more=exhausted).findings == []


def test_routes_are_no_actors(tmp_path):
    def routes(step):
        times = {"/a": 0.01, "/b": 0.01, "/slow": 2}
        return [timer("http", [t], step, labels={"route": route}) for route, t in times.items()]

    assert loop(tmp_path, data=0, step=0.1, wall=0.1, more=routes).findings == []


@pytest.mark.parametrize(("more_tokens", "codes"), [(0, ["slowdown"]), (100, [])])
def test_without_timers_the_clock_shows_a_slowdown_unless_the_work_grew(
    tmp_path, more_tokens, codes
):
    lines, now = [], 0
    for step in range(80):
        span = now, (now := now + 1 + (step >= 50))
        tokens = 100 + more_tokens * (step >= 50)
        lines.append(window("train/tokens", [tokens], step, span=span, kind="counter"))
    run = runs.load(write(tmp_path / "log.jsonl", lines))
    assert [each.code for each in run.findings] == codes


def test_a_resumed_run_warms_up_again_and_its_first_end_is_no_finding(tmp_path):
    Job(ending=lambda rank: None).run(tmp_path)
    Job(steps=60, first_step=120, began=100.0, identity={"attempt": 2}).run(tmp_path)
    run = runs.load(tmp_path)
    assert (run.status, run.attempts, run.findings) == ("ok", 2, [])


@pytest.mark.parametrize(("leak", "codes"), [(0, []), (0.1, ["memory_growth"])])
def test_memory_that_rises_before_the_first_step_is_no_leak(tmp_path, leak, codes):
    lines = [start()]
    for second in range(108):  # the imports and the model take 100 s
        step, span = second - 100 if second >= 100 else None, (second, second + 1)
        used = GIB * (min(second, 100) / 100 + leak * (step or 0))
        lines.append(window("process/memory", [used], span=span, kind="gauge", unit="By"))
        if step is not None:
            lines.append(window("loss", [1], step, span=span))
    run = runs.load(write(tmp_path / "log.jsonl", [*lines, end(108)]))
    assert [each.code for each in run.findings] == codes


@pytest.mark.parametrize(
    ("children", "codes"),
    [
        (lambda second: second + 1, []),
        (lambda second: 1, ["memory_growth"]),
        (lambda second: int(second > 55), ["memory_growth"]),
    ],
)
def test_memory_that_rises_while_children_start_is_no_leak(tmp_path, children, codes):
    lines = [start()]
    for second in range(60):
        gauge = {"span": (second, second + 1), "kind": "gauge"}
        lines.append(window("process/memory", [GIB * (1 + second / 10)], unit="By", **gauge))
        lines.append(window("process/children", [children(second)], **gauge))
    run = runs.load(write(tmp_path / "log.jsonl", [*lines, end(60)]))
    assert [finding.code for finding in run.findings] == codes


@pytest.mark.parametrize(("unmeasured", "used"), [(0, "used 2"), (GIB, "used at least 2")])
def test_a_dead_jobs_memory_is_told_with_its_doubt(tmp_path, unmeasured, used):
    sizes = {"memory": 2 * GIB, "memory_limit": 8 * GIB, "memory_unmeasured": unmeasured}
    gauge = {"span": (0, 1), "kind": "gauge", "unit": "By"}
    lines = [window(f"process/{name}", [size], **gauge) for name, size in sizes.items()]
    [finding] = runs.load(write(tmp_path / "log.jsonl", [start(), *lines])).findings
    assert used in finding.message


def codes_of_steps(folder, windows, waited=lambda step: 0):
    """`windows` has the seconds of the steps that each holds."""
    lines = [start()]
    now = 0
    step = -1
    for seconds in windows:
        step += len(seconds)
        span = now, now + sum(seconds)
        now += sum(seconds)
        lines.append(timer(STEP, seconds, step, inside=[], span=span))
        if waited(step):
            wait = {"span": span, "kind": "counter", "unit": "s"}
            lines.append(window("asyncmon.cpu_wait", [waited(step)], step, **wait))
    run = runs.load(write(folder / "log.jsonl", [*lines, end(now, step)]))
    return [finding.code for finding in run.findings]


@pytest.mark.parametrize("period", [7, 16, 23, 40])
@pytest.mark.parametrize("rounds", [4, 6, 9])
def test_steady_rollouts_are_no_slowdown_though_later_steps_share_windows(tmp_path, period, rounds):
    seconds = [0.014 + 1.2 * (step % period == 0) for step in range(period * rounds)]
    windows = [[]]
    for step, took in enumerate(seconds):
        if windows[-1] and (step <= 50 or sum(windows[-1]) >= 0.5):
            windows.append([])
        windows[-1].append(took)
    assert codes_of_steps(tmp_path, windows) == []


@pytest.mark.parametrize(("forward", "advice"), [(0.02, "the machine"), (0, "a list")])
def test_a_slowdown_of_all_parts_alike_points_to_the_machine(tmp_path, forward, advice):
    lines = [start()]
    for step in range(100):
        parts = {FORWARD: 0.04 + forward * (step > 50), BACKWARD: 0.06 + 0.03 * (step > 50)}
        lines += [timer(name, [seconds], step, inside=[STEP]) for name, seconds in parts.items()]
        whole = sum(parts.values())
        lines.append(timer(STEP, [whole], step, inside=[], children=whole))
    [finding] = runs.load(write(tmp_path / "log.jsonl", [*lines, end(100)])).findings
    assert advice in finding.message


@pytest.mark.parametrize(("wait", "codes"), [(0.05, []), (0, ["slowdown"])])
def test_steps_that_came_to_wait_for_a_core_are_not_blamed_on_the_code(tmp_path, wait, codes):
    windows = [[0.05 + 0.05 * (step > 50)] for step in range(100)]
    assert codes_of_steps(tmp_path, windows, lambda step: wait * (step > 50)) == codes


@pytest.mark.parametrize(
    ("prefix", "is_training"),
    [
        *((prefix, True) for prefix in ("learner", "retrieval", "value", "contest", "envelope")),
        *((prefix, False) for prefix in ("val", "validation", "runEval", "optimizer", "env_2")),
    ],
)
def test_a_steps_timer_is_told_by_whole_words(tmp_path, prefix, is_training):
    lines = [start()]
    for step in range(30):
        lines.append(timer(f"{prefix}/data", [0.9], step, inside=[f"{prefix}/step"]))
        lines.append(timer(f"{prefix}/step", [1], step, inside=[], children=0.9))
    run = runs.load(write(tmp_path / "log", [*lines, end(30)]))
    assert [each.code for each in run.findings] == ["input_bound"] * is_training


@pytest.mark.parametrize(
    ("name", "is_blamed"),
    [
        *((name, True) for name in ("compute", "output", "await_env", "testbed", "commit")),
        *((name, False) for name in ("queue_put", "allReduce", "waiting", "evaluate")),
    ],
)
def test_an_actors_timer_is_told_by_whole_words(tmp_path, name, is_blamed):
    def actors(step):
        times = enumerate([0.02, 0.02, 0.09])
        return [timer(name, [seconds], step, labels={"actor": str(n)}) for n, seconds in times]

    found = loop(tmp_path, data=0, step=0.1, wall=0.1, more=actors).findings
    assert [(each.code, each.stat) for each in found] == [("straggler", name)] * is_blamed


@pytest.mark.parametrize(
    ("cause", "headline", "words"),
    [
        ({"signal": "SIGHUP"}, "(SIGHUP)", "by SIGHUP at step 7. That usually comes when"),
        ({"program": "/bin/sh"}, "(os.exec of sh)", "with the program /bin/sh at step 7"),
    ],
)
def test_a_hang_up_and_an_exec_are_no_preemption(tmp_path, cause, headline, words):
    run = runs.load(write(tmp_path / "log", [start(), end(1, 7, "terminated", **cause)]))
    [finding] = run.findings
    assert finding.code == "terminated"
    assert run.to_dict()["ending"] == f"terminated at step 7 {headline}"
    assert words in finding.message
    assert "preemption" not in finding.message


@pytest.mark.parametrize(("growth", "stats"), [(0, []), (0.05, [STEP])])
def test_evaluations_that_begin_midway_neither_make_nor_hide_a_slowdown(tmp_path, growth, stats):
    lines = [start()]
    now = 0
    for step in range(480):
        seconds = 0.05 + growth * step / 480
        pause = 1.5 * (step >= 240 and step % 10 == 0)
        span = (now, now + seconds + pause)
        now = span[1]
        lines.append(timer(STEP, [seconds], step, inside=[], span=span))
        if pause:
            lines.append(timer("train/eval", [pause], step, inside=[], span=span))
    run = runs.load(write(tmp_path / "log.jsonl", [*lines, end(now, 479)]))
    assert [finding.stat for finding in run.findings] == stats


def test_a_slowdown_says_that_it_leaves_out_evaluations_which_only_came_more_often(tmp_path):
    lines = [start()]
    now = 0
    for step in range(480):
        seconds = 0.004 + 0.012 * step / 480
        pause = 0.15 * (step >= 240 and step % 10 == 0)
        span = (now, now + seconds + pause)
        now = span[1]
        lines.append(timer("train/forward", [seconds], step, inside=[STEP], span=span))
        lines.append(
            timer(STEP, [now - span[0]], step, inside=[], children=now - span[0], span=span)
        )
        if pause:
            lines.append(timer("train/eval", [pause], step, inside=[STEP], span=span))
    [finding] = runs.load(write(tmp_path / "log.jsonl", [*lines, end(now, 479)])).findings
    assert finding.stat == "train/forward"
    assert "ms, not counting train/eval. train/forward grew" in finding.message
