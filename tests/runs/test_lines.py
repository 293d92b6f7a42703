"""From stacks to lines: the bottleneck, the findings that have a line, and comparisons."""

from pathlib import Path

import pytest

from asyncmon import runs
from asyncmon.runs._read import stacks as reading
from tests.runs.planted import DATA, STEP, end, start, timer, window, write
from tests.runs.sampled import GATHERING, IDLE_LOOP, awaiting, own, running, stacks, waiting

SLEEP = {"call": "asyncio.sleep"}
HEARTBEAT = awaiting(1, own("beat", 70, within=["while"], **SLEEP), "sleep")
LISTENERS = awaiting(500, own("listen", 80), "read", actor="loose task")


def load(tmp_path, *windows, seconds=4):
    return runs.load(write(tmp_path / "main.jsonl", [start(), *windows, end(seconds)]).parent)


def steadily(*samples, **fields):
    return [stacks(second, *samples, **fields) for second in range(1, 5)]


ON_A_LOOP = {
    "the innermost limit, not the longest queue": (
        ("queueing", 11),
        awaiting(950, own("call", 10, call="with entrance"), "acquire"),
        awaiting(46, own("call", 11, call="with model", within=["with entrance"]), "acquire"),
        awaiting(4, own("call", 12, within=["with model", "with entrance"]), "read"),
    ),
    "a limit whose holders wait for the outside": (
        ("queueing", 10),
        awaiting(96, own("call", 10, call="with slots"), "acquire"),
        awaiting(4, own("call", 11, within=["with slots"]), "read"),
    ),
    "the slow stage, not the many that wait for it": (
        ("waiting", 21),
        awaiting(0.9, own("read", 11, fills=True), "put"),
        awaiting(0.1, own("read", 10, fills=True), "read"),
        awaiting(
            1, own("translate", 21, fills=True, drains=True, within=["while"], **SLEEP), "sleep"
        ),
        awaiting(7, own("write", 30, drains=True), "get"),
        awaiting(1, own("write", 31, drains=True), "read"),
    ),
    "a library's own queue is the outside": (
        ("waiting", 10),
        awaiting(3, own("stream", 10), "recv", "get"),
    ),
    "a slow HTTP/2 server is no full pool": (
        ("waiting", 10),
        awaiting(17, own("call", 10), "http2", "httpx lock", "lock"),
    ),
    "nor is a slow query": (("waiting", 10), awaiting(17, own("call", 10), "greenlet", "flag")),
    "a task without the user's code goes by the line that awaits it": (
        ("waiting", 90),
        awaiting(30, "recv", "read"),
    ),
}


@pytest.mark.parametrize("case", ON_A_LOOP)
def test_the_bottleneck_follows_the_wait_past_idle_tasks(tmp_path, case):
    expected, *samples = ON_A_LOOP[case]
    run = load(tmp_path, *steadily(IDLE_LOOP, GATHERING, HEARTBEAT, LISTENERS, *samples))
    assert (run.bottleneck.code, run.bottleneck.line) == expected
    assert (run.bottleneck.file, run.findings) == ("/job/job.py", [])
    assert str(run).split("\n\n")[1] == f"Bottleneck: {run.bottleneck.message}"


@pytest.mark.parametrize(
    ("pool", "frames"),
    [
        ("httpx's connection pool", [["httpx pool"], ["httpx lock", "lock"]]),
        ("httpx's connection pool", [["httpx2 pool"]]),
        ("a pool of database connections", [["greenlet", "get"]]),
    ],
)
def test_a_librarys_pool_is_called_by_its_name(tmp_path, pool, frames):
    queues = [awaiting(20, own("call", 10), *below) for below in frames]
    at_work = awaiting(2, own("call", 10), "read")
    run = load(tmp_path, *steadily(IDLE_LOOP, GATHERING, *queues, at_work))
    assert f"queue for {pool} at job.py:10" in run.bottleneck.message


@pytest.mark.parametrize(("load_of_other", "is_mentioned"), [(0.95, True), (0.3, False)])
def test_a_second_stage_that_could_be_the_slow_one_is_mentioned(
    tmp_path, load_of_other, is_mentioned
):
    samples = [
        waiting(1, own("main", 5, drains=True), "get"),
        running(1, own("decode", 20, fills=True), actor="thread"),
        waiting(load_of_other, own("upload", 30, fills=True), "read", actor="thread"),
        waiting(1 - load_of_other, own("upload", 31, fills=True), "put", actor="thread"),
    ]
    bottleneck = load(tmp_path, *steadily(*samples)).bottleneck
    assert bottleneck.function == "decode"
    assert ("may also wait for job.py:30 in upload" in bottleneck.message) == is_mentioned


def test_a_task_that_awaits_a_subprocess_leads_to_that(tmp_path):
    main = awaiting(1, own("main", 5), "communicate", actor="main task")
    assert "was not seen" in load(tmp_path, *steadily(IDLE_LOOP, main)).bottleneck.message
    child = start(pid=7, parent=100, only_stacks=True)
    write(tmp_path / "slot.jsonl", [child, *steadily(running(1, own("encode", 12))), end(4)])
    assert runs.load(tmp_path).bottleneck.function == "encode"
    assert "for another" not in runs.load(tmp_path).bottleneck.message
    several = window("process/children", [2], kind="gauge")
    (tmp_path / "main.jsonl").unlink()
    assert "for another" in load(tmp_path, *steadily(IDLE_LOOP, main), several).bottleneck.message


def test_memory_that_grows_with_the_tasks_is_put_down_to_them(tmp_path):
    gauge = {"kind": "gauge", "unit": "By"}
    lines = [
        window("process/memory", [2**30 * (1 + at / 10)], span=(at, at + 1), **gauge)
        for at in range(60)
    ]
    run = load(tmp_path, *lines, *with_tasks(range(200, 12_200, 200)), seconds=60)
    [message] = [finding.message for finding in run.findings if finding.code == "memory_growth"]
    assert ("So do the tasks" in message, "tensors" in message) == (True, False)


@pytest.mark.parametrize(
    ("timer", "advice"), [("fetch", "a list, a dict or a cache"), ("train/backward", "tensors")]
)
def test_advice_on_growing_memory_names_tensors_only_with_torch(tmp_path, timer, advice):
    gauge = {"kind": "gauge", "unit": "By"}
    lines = [
        window("process/memory", [2**30 * (1 + at / 10)], span=(at, at + 1), **gauge)
        for at in range(60)
    ]
    run = load(tmp_path, *lines, window(timer, [0.1]), seconds=60)
    [message] = [finding.message for finding in run.findings if finding.code == "memory_growth"]
    assert advice in message


def test_a_long_phase_of_few_tasks_outweighs_a_short_one_of_many(tmp_path):
    burst = stacks(1, IDLE_LOOP, GATHERING, awaiting(1000, own("fetch", 10), "read"))
    rest = steadily(IDLE_LOOP, GATHERING, awaiting(2, own("upload", 20), "read"))[1:]
    run = load(tmp_path, burst, *rest)
    assert (run.hotspots()[0].function, run.bottleneck.function) == ("fetch", "upload")
    assert (
        "75% of the time at job.py:20 in upload (StreamReader.read), in 2 tasks"
        in run.bottleneck.message
    )


@pytest.mark.parametrize(("ready", "is_rough"), [(0.05, False), (0.4, True)])
def test_shares_on_a_busy_machine_are_said_to_be_rough(tmp_path, ready, is_rough):
    run = load(tmp_path, *steadily(running(1, own("main", 5)), cpu=1 - ready, ready=ready))
    assert ("rough" in run.bottleneck.message) == is_rough


def test_a_lock_leads_to_its_holder_in_another_function(tmp_path):
    run = load(
        tmp_path,
        *steadily(
            waiting(1, own("look_up", 5, call="with self._lock")),
            running(0.6, own("refresh", 20, within=["with cache._lock"]), actor="thread"),
            running(0.4, own("other", 30), actor="thread"),
        ),
    )
    assert (run.bottleneck.code, run.bottleneck.function) == ("computing", "refresh")
    assert "It holds a lock, which job.py:5 in look_up waits for." in run.bottleneck.message


@pytest.mark.parametrize(("backlog", "expected"), [(0, ("waiting", 20)), (30, ("queueing", 5))])
def test_a_pool_is_the_limit_only_if_calls_queue_for_it(tmp_path, backlog, expected):
    workers = waiting(2, own("read", 20, call="time.sleep"), actor="worker")
    run = load(tmp_path, *steadily(waiting(1, own("main", 5), "result"), workers, backlog=backlog))
    assert (run.bottleneck.code, run.bottleneck.line) == expected


def test_imports_and_the_start_up_are_no_bottleneck(tmp_path):
    importing = stacks(20, running(1, own("<module>", 1), end="import"), seconds=20)
    loading = stacks(30, running(1, own("load", 5)), seconds=10, steps=(None, 0))
    training = stacks(32, running(1, own("train", 9)), seconds=2, steps=(0, 50))
    assert load(tmp_path / "a", importing, loading, training).bottleneck.function == "train"
    assert load(tmp_path / "b", importing).bottleneck is None
    assert "too short" in str(runs.load(tmp_path / "b"))


def test_input_bound_names_the_function_in_the_loaders_workers(tmp_path):
    lines = []
    for step in range(40):
        span = step / 10, (step + 1) / 10
        lines.append(timer(DATA, [0.09], step, inside=[STEP], span=span))
        lines.append(timer(STEP, [0.1], step, inside=[], children=0.09, span=span))
    main = waiting(0.9, own("train", 40), "loader", timer=DATA), running(0.1, own("train", 41))
    load(tmp_path, *lines, *steadily(*main))
    worker = start(pid=7, parent=100, only_stacks=True)
    write(tmp_path / "slot.jsonl", [worker, *steadily(running(1, "worker", own("blur", 12)))])
    run = runs.load(tmp_path)
    [finding] = run.findings
    assert (finding.code, finding.function, finding.line) == ("input_bound", "blur", 12)
    assert (run.status, run.bottleneck.function) == ("ok", "blur")


def test_a_collective_leads_to_the_line_where_the_late_rank_differs(tmp_path):
    shared = running(0.45, own("forward", 10))
    for rank in range(4):
        other = waiting(0.55, own("train", 30), "all_reduce")
        if rank == 2:
            other = waiting(0.55, own("read_shard", 20, call="file.read"))
        write(tmp_path / f"{rank}.jsonl", [start(rank=rank), *steadily(shared, other), end(4)])
    run = runs.load(tmp_path)
    assert (run.bottleneck.function, run.bottleneck.rank) == ("read_shard", 2)
    assert [spot.function for spot in run.hotspots(rank=2)] == ["read_shard", "forward"]


def test_a_line_that_spins_for_the_gpu_is_said_to_wait_for_it(tmp_path):
    samples = steadily(running(1, own("train", 9, call="loss.item")))
    assert load(tmp_path / "cpu", *samples).bottleneck.code == "computing"
    run = load(tmp_path / "gpu", window("gpu/memory", [1.0], kind="gauge"), *samples)
    assert run.bottleneck.code == "waiting"
    assert "waits for the GPU" in run.bottleneck.message


PARSING = running(1, own("parse", 7), on_loop=True)
COMPILING = running(1, own("train", 7), end="compile")


def with_tasks(counts):
    maker = ["deliver", "/job/job.py", 7, "main"]
    return [
        stacks(
            second, IDLE_LOOP, awaiting(count, own("deliver", 3), "read"), tasks=count, maker=maker
        )
        for second, count in enumerate(counts, 1)
    ]


def compiled(counts):
    return [stacks(at, COMPILING, compilations=count) for at, count in enumerate(counts, 1)]


@pytest.mark.parametrize(
    ("windows", "code", "words"),
    [
        (steadily(PARSING, awaiting(9, own("work", 3), end="turn")), "loop_saturated", "9 tasks"),
        (steadily(PARSING), None, ""),
        (with_tasks([200, 400, 600, 800, 1000, 0]), "tasks_growing", "by 200 a second"),
        (with_tasks([200, 400, 600, 600, 610, 605, 612]), None, ""),
        (with_tasks([2, 2, 3, 3, 5000]), None, ""),
        (compiled([2, 6, 10, 14]), "recompiling", "14 times"),
        (compiled([1, 2, 3, 4]), None, ""),
        (steadily(PARSING, cpu=2, ready=14, cores=2), "cpu_starved", "too many threads"),
        (steadily(PARSING, cpu=0.3, ready=0.7, cores=2), "cpu_starved", "shares the machine"),
        (steadily(PARSING, cpu=0.5, throttled=0.5, cores=0.5), "cpu_starved", "throttled"),
        (steadily(PARSING, cpu=1, ready=0.1, cores=2), None, ""),
        ([*steadily(PARSING), window("process/gc_time", [2.0], kind="counter")], "gc", "50%"),
        ([*steadily(PARSING), window("process/gc_time", [0.4], kind="counter")], None, ""),
    ],
)
def test_each_finding_has_its_line_and_its_healthy_twin_has_none(tmp_path, windows, code, words):
    findings = load(tmp_path, *windows).findings
    assert [(finding.code, finding.line) for finding in findings] == [(code, 7)] * bool(code)
    assert all(words in finding.message for finding in findings)


@pytest.mark.parametrize(("ready", "found"), [(0, ("slowdown", 20)), (0.6, ("cpu_starved", 20))])
def test_a_slowdown_names_the_line_that_grew_unless_the_cores_were_taken(tmp_path, ready, found):
    lines = []
    now = 0
    for tenth in range(10):
        grown = 0.03 * tenth
        for step in range(10 * tenth, 10 * tenth + 10):
            lines.append(timer(STEP, [0.1 + grown], step, inside=[], span=(now, now + 0.1 + grown)))
            now += 0.1 + grown
        share = grown / (0.1 + grown)
        samples = running(1 - share, own("train", 10)), running(share, own("log", 20))
        seconds = 1 + 10 * grown
        lacking = ready * seconds * (tenth > 3)
        fields = {"cpu": seconds - lacking, "ready": lacking, "cores": 2}
        lines.append(stacks(now, *samples, seconds=seconds, steps=(step - 10, step), **fields))
    [finding] = load(tmp_path, *lines, seconds=now).findings
    assert (finding.code, finding.line) == found


def test_compare_follows_a_line_that_has_moved_also_without_steps(tmp_path):
    before = running(0.5, own("parse", 10, digest=1)), running(0.5, own("save", 20, digest=2))
    after = running(0.75, own("parse", 20, digest=1)), running(0.25, own("save", 30, digest=2))
    old = load(tmp_path / "old", stacks(4, *before, seconds=4))
    new = load(tmp_path / "new", stacks(8, *after, seconds=8), seconds=8)
    found = runs.compare(old, new)
    assert (found.verdict, found.step_time, found.has_steps) == ("slower", (4, 8), False)
    moved = {"file": "/job/job.py", "line": 20, "function": "parse", "old_line": 10}
    assert found.to_dict()["lines"] == [moved | {"old": 2, "new": 6}]
    assert found.to_dict()["low"] is None
    assert "job.py:20 in parse (was line 10) accounts for about +4.00 s" in str(found)
    assert runs.compare(old, old).verdict == "inconclusive"


def long_steps(folder, rollouts):
    """Each step is so many windows of 10 s at one line, and then one at another."""
    lines = []
    now = 0
    before = None
    for step, windows in enumerate(rollouts):
        span = now, now + 10 * (windows + 1)
        for _ in range(windows):
            now += 10
            lines.append(
                stacks(now, running(1, own("roll", 10)), seconds=10, steps=(before, before))
            )
        now += 10
        lines.append(stacks(now, running(1, own("learn", 20)), seconds=10, steps=(before, step)))
        lines.append(timer(STEP, [span[1] - span[0]], step, inside=[], span=span))
        before = step
    return load(folder, *lines, seconds=now)


@pytest.mark.parametrize("steps", [2, 3, 11, 40])
def test_the_bottleneck_of_long_steps_has_its_share_of_whole_steps(tmp_path, steps):
    assert "with 75%, is job.py:10 in roll" in long_steps(tmp_path, [3] * steps).bottleneck.message


def test_compare_finds_the_line_in_the_first_windows_of_a_long_step(tmp_path):
    found = runs.compare(long_steps(tmp_path / "a", [3] * 10), long_steps(tmp_path / "b", [5] * 10))
    [change] = found.lines
    assert (change.function, change.old, change.new) == pytest.approx(("roll", 30, 50))


def test_a_slowdown_of_long_steps_names_the_line_that_grew(tmp_path):
    [finding] = long_steps(tmp_path, [step // 12 for step in range(30)]).findings
    assert (finding.code, finding.function) == ("slowdown", "roll")


def test_a_pause_between_short_steps_is_no_part_of_them_in_a_comparison(tmp_path):
    def run(folder, pause):
        lines = [timer(STEP, [0.1 if step else 3], step, inside=[]) for step in range(100)]
        for now in range(1, 11):
            steps = 10 * now - 10, 10 * now
            lines.append(stacks(now, running(1, own("train", 10)), steps=steps))
            if pause and now == 5:
                lines.append(stacks(now, running(1, own("evaluate", 20)), steps=(50, 50)))
        return load(folder, *lines, seconds=100)

    assert not runs.compare(run(tmp_path / "a", False), run(tmp_path / "b", True)).lines


def test_a_rare_long_step_is_no_pause(tmp_path):
    old = long_steps(tmp_path / "a", [0] * 10)
    new = long_steps(tmp_path / "b", [0, *[0, 0, 4] * 3])
    change = runs.compare(old, new).lines[0]
    assert (change.function, change.old) == ("roll", 0)


@pytest.mark.parametrize("outer", [None, "never closed"])
def test_what_the_main_thread_does_outside_the_steps_timer_is_no_part_of_a_step(tmp_path, outer):
    def run(folder, share):
        around = [outer] if outer else []
        lines = [timer(STEP, [0.1], step, inside=around, children=0.05) for step in range(100)]
        lines += [timer(DATA, [0.05], step, inside=[*around, STEP]) for step in range(100)]
        samples = [running((1 - share) / 2, own(name, 10), timer=name) for name in (STEP, DATA)]
        samples.append(running(share, own("evaluate", 20), timer=outer))
        for now in range(1, 11):
            lines.append(stacks(now, *samples, steps=(10 * now - 10, 10 * now)))
        return load(folder, *lines, seconds=100)

    assert not runs.compare(run(tmp_path / "a", 0), run(tmp_path / "b", 0.5)).lines


def steps_on_a_loop(folder, between=None):
    """Steps of 0.1 s in the main task. With a sample for it, as much time lies `between` them."""
    count = 5 if between else 10
    share = count / 10
    lines = [timer(STEP, [0.1], step, inside=[]) for step in range(10 * count)]
    samples = [
        on_loop(share / 2, own("main", 10), timer=STEP),
        waiting(share / 2, RUNNER, "select", end="loop", on_loop=True),
        awaiting(share / 2, own("main", 11), "read", actor="main task", timer=STEP),
        *(between or ()),
    ]
    for now in range(1, 11):
        lines.append(stacks(now, *samples, steps=(count * now - count, count * now)))
    return load(folder, *lines, seconds=100)


RUNNER = own("<module>", 99, call="asyncio.run")


def on_loop(share, *frames, **more):
    return running(share, RUNNER, *frames, on_loop=True, **more)


@pytest.mark.parametrize(
    "between",
    [
        [on_loop(0.5, own("main", 20))],
        [
            waiting(0.5, RUNNER, "select", end="loop", on_loop=True),
            awaiting(0.5, own("main", 20), "read", actor="main task"),
        ],
    ],
)
def test_what_the_main_task_does_outside_the_steps_timer_is_no_part_of_a_step(tmp_path, between):
    found = runs.compare(steps_on_a_loop(tmp_path / "a"), steps_on_a_loop(tmp_path / "b", between))
    assert (found.lines, found.warnings) == ([], [])


def test_a_comparison_says_if_another_tasks_work_may_lie_between_the_steps(tmp_path):
    other = [on_loop(0.5, own("upload", 30))]
    found = runs.compare(steps_on_a_loop(tmp_path / "a"), steps_on_a_loop(tmp_path / "b", other))
    assert found.lines[0].function == "upload"
    [warning] = found.warnings
    assert warning.endswith("so their seconds are rough.")


def test_a_comparison_by_the_clock_has_the_line_between_the_steps(tmp_path):
    def run(folder, pause):
        lines = []
        for step in range(15):
            began = step * (1 + pause)
            span = began, began + 1 + pause
            if pause:
                saving = running(1, own("save", 20))
                lines.append(stacks(began + pause, saving, seconds=pause, steps=(step - 1,) * 2))
            training = running(1, own("train", 10), timer=STEP)
            lines.append(stacks(span[1], training, steps=(step - 1, step)))
            lines.append(timer(STEP, [1], step, inside=[], span=span))
        return load(folder, *lines, seconds=span[1])

    found = runs.compare(run(tmp_path / "a", 0), run(tmp_path / "b", 2))
    assert (found.stat, [change.function for change in found.lines]) == (None, ["save"])


def test_many_tasks_in_one_timer_are_given_as_a_number_and_a_time_for_each(tmp_path):
    lines = [timer(name, [1.0] * 100, inside=inside) for name, inside in (("a", []), ("b", ["a"]))]
    rows = [row.split() for row in str(load(tmp_path, *lines)).splitlines()]
    assert ["Time", "total", "self", "at", "once", "each", "count"] in rows
    assert ["100.0", "1.00", "s", "100"] in [row[-4:] for row in rows if row[:1] == ["b"]]


@pytest.mark.parametrize(
    "damage",
    [
        {"seconds": 0},
        {"frames": []},
        {"samples": [["asleep"]]},
        {"cpu": -1},
        {"tasks": 10**400},
        {"files": "text"},
    ],
)
def test_a_damaged_window_is_counted_and_the_others_stand(tmp_path, damage):
    run = load(tmp_path, stacks(1, PARSING) | damage, stacks(2, PARSING))
    assert run.warnings == ["Skipped 1 damaged window of stacks."]
    assert run.hotspots()[0].seconds == 1


def test_a_long_run_keeps_all_its_time_in_a_few_periods(tmp_path):
    run = load(tmp_path, *(stacks(second, PARSING) for second in range(1, 501)))
    [process] = run._contents.processes
    assert (len(process.samples.periods), run.hotspots()[0].seconds) == (reading.MOST_PERIODS, 500)


def test_stacks_that_a_release_has_stored_still_name_their_line():
    run = runs.load(Path(__file__).parents[1] / "samples" / "run-v1-stacks")
    assert (run.bottleneck.code, run.bottleneck.line, run.warnings) == ("queueing", 7, [])
    assert run.hotspots()[0].callee == "Semaphore.acquire"


def test_a_thread_that_only_sleeps_is_not_what_an_event_waits_for(tmp_path):
    poller = waiting(1, own("poll", 4, call="time.sleep"), actor="thread")
    run = load(tmp_path, *steadily(waiting(1, own("main", 12), "event"), poller))
    assert run.bottleneck.function == "main"


def test_a_slow_stage_gets_the_time_of_the_stages_that_wait_for_it(tmp_path):
    _, *samples = ON_A_LOOP["the slow stage, not the many that wait for it"]
    run = load(tmp_path, *steadily(IDLE_LOOP, GATHERING, *samples))
    assert "waits 100% of the time at job.py:21" in run.bottleneck.message


def test_a_stored_servers_run_has_its_slow_route():
    run = runs.load(Path(__file__).parents[1] / "samples" / "run-v1-server")
    [slow] = [finding for finding in run.findings if finding.code == "slow_requests"]
    assert slow.message == (
        "GET /orders/{id}: 1 of 10 requests took 1.20 s. It spent 100% of that waiting at "
        "shop.py:13 in order (asyncio.sleep). The timer db has 100% of it."
    )
    assert (run.bottleneck.code, run.bottleneck.line) == ("waiting", 13)
    assert [hotspot.file for hotspot in run.hotspots() if hotspot.state == "awaiting"] == [
        slow.file
    ]
    assert [timing.path[-1] for timing in run.breakdown()] == [
        "http/request",
        "GET /orders/{id}",
        "db",
    ]


@pytest.mark.parametrize(
    ("later", "delay", "at_once"),
    [
        ({"attempt": 2, "host": "another"}, 10, "1.0"),
        ({}, 10, "1.0"),  # a shell's next script
        ({}, 0, "2.0"),
        ({"host": "late clock"}, 100, "2.0"),
    ],
)
def test_only_processes_that_run_side_by_side_are_at_a_line_at_once(
    tmp_path, later, delay, at_once
):
    for pid, fields, began in [(1, {}, 0), (2, later, delay)]:
        windows = [stacks(began + second, running(1, own("work", 10))) for second in range(1, 5)]
        write(tmp_path / f"{pid}.jsonl", [start(began, pid=pid, **fields), *windows])
    [row] = [line for line in str(runs.load(tmp_path)).splitlines() if line.startswith("job.py:10")]
    assert row.split()[-1] == at_once


def test_processes_within_anothers_time_add_nothing_to_the_time_sampled(tmp_path):
    for pid, began, seconds in [(1, 0, 10), (2, 1, 2), (3, 5, 2)]:
        sampled = stacks(began + seconds, running(1, own("work", 10)), seconds=seconds)
        write(tmp_path / f"{pid}.jsonl", [start(began, pid=pid), sampled])
    assert runs.load(tmp_path).to_dict()["sampled"] == pytest.approx(10)
