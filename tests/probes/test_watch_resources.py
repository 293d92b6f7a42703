"""`watch_resources` in real processes."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import anyio
import psutil
import pytest

from asyncmon import watch_resources
from asyncmon._probes.resources import budget, limits, process, sampler, sharing
from asyncmon._runtime import identity
from asyncmon._runtime.collector import GcTime

MIB = 2**20
GAUGES = {"cpu", "cpu_limit", "memory", "memory_limit", "threads", "open_files"}
NAMES = {f"process/{name}" for name in (*GAUGES, "gc_time")}
UNMEASURED = "process/memory_unmeasured"
OF_CHILDREN = {"process/children", UNMEASURED}  # an earlier test may have left a resource tracker
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's accounts")


@pytest.fixture(autouse=True)
def _without_gpus(monkeypatch):
    monkeypatch.setattr(sampler, "read_gpus", dict)


@pytest.fixture(params=["the kernel's lists", "psutil's search"])
def tree(request, monkeypatch):
    """A `ProcessTree` that reads everything each time."""
    monkeypatch.setattr(budget.Budget, "run", lambda self, job: job())
    if request.param == "psutil's search":
        monkeypatch.setattr(identity, "_LISTS_CHILDREN", False)
    return process.ProcessTree()


def values(bus):
    return {series.name: series.value for series in bus.collect()}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def child(source):
    """A process that has run `source`, and ends with the block."""
    source = f"import os, sys, time\n{source}\nos.write(1, b'.')\nsys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as started:
        started.stdout.read(1)
        yield started


def test_the_shortest_run_logs_one_window_of_each_and_steps_log_none(bus, events):
    bus.configure(window_size="step")
    with watch_resources(3600, bus=bus):
        for step in range(3):
            bus.step(step)
        assert bus.flush()
        assert events == []
    assert bus.flush()
    assert sorted(event.stat for event in events if event.stat not in OF_CHILDREN) == sorted(NAMES)
    assert {event.stat: event.unit for event in events if event.unit} == {
        "process/memory": "By",
        "process/memory_limit": "By",
        "process/gc_time": "s",
    }


def test_its_gauges_go_when_it_ends_and_leave_nothing_behind(bus, events):
    callbacks = gc.callbacks[:]
    with watch_resources(3600, bus=bus):
        assert values(bus)["process/memory"] > MIB
    assert (set(values(bus)), gc.callbacks) == ({"process/gc_time"}, callbacks)
    assert bus.flush()
    logged = len(events)
    bus._registry.windows.close_all()  # as at exit
    assert len(events) == logged


@pytest.mark.anyio
async def test_a_cancelled_block_still_logs_its_last_windows(bus, events):
    with anyio.CancelScope() as scope:
        async with watch_resources(bus=bus):
            scope.cancel()
            await anyio.sleep_forever()
    assert {event.stat for event in events} - OF_CHILDREN == NAMES


def test_it_keeps_reading(bus):
    with watch_resources(0.01, bus=bus), contextlib.ExitStack() as files:
        before = values(bus)["process/open_files"]
        for _ in range(50):
            files.enter_context(open(os.devnull))
        wait_until(lambda: values(bus)["process/open_files"] >= before + 40)


def test_nested_and_repeated_use_counts_nothing_twice(bus):
    for interval in (3600, 1800):
        before = values(bus).get("process/gc_time", 0)
        began = time.perf_counter()
        with watch_resources(interval, bus=bus) as watch:
            callbacks = len(gc.callbacks)
            with watch, watch_resources(60, bus=bus):
                assert len(gc.callbacks) == callbacks
                gc.collect()
            assert values(bus)["process/cpu_limit"] <= os.cpu_count()
        assert 0 < values(bus)["process/gc_time"] - before < time.perf_counter() - began


def test_timing_a_collection_runs_no_python_code_that_could_swallow_ctrl_c():
    timer = GcTime()
    calls = []
    timer.close()
    sys.setprofile(lambda frame, event, arg: calls.append(event))
    timer._hook.callback("start", {})
    timer._hook.callback("stop", {})
    sys.setprofile(None)
    assert "call" not in calls
    assert (timer.take() > 0, timer.take()) == (True, 0)


def test_a_name_that_is_taken_is_reported_and_the_rest_go_on(bus, events, caplog):
    bus.record("process/threads", 1)
    with watch_resources(bus=bus):
        pass
    assert {event.stat for event in events} >= NAMES - {"process/threads"}
    assert "no figures for process/threads" in caplog.text


def test_a_reading_that_hangs_holds_up_neither_the_caller_nor_other_gauges(bus, monkeypatch):
    from asyncmon._probes.resources import watch

    resume = threading.Event()
    monkeypatch.setattr(sampler, "read_gpus", lambda: resume.wait(60) and {})
    monkeypatch.setattr(watch, "_PATIENCE", 0.01)
    with watch_resources(bus=bus):
        bus.gauge("queue", lambda: 3)
        wait_until(lambda: values(bus).get("queue") == 3)
    resume.set()
    wait_until(lambda: set(values(bus)) == {"queue", "process/gc_time"})
    bus.gauge("queue").close()


@pytest.mark.parametrize("interval", [0, -1, float("nan"), "1s"])
def test_a_bad_interval_is_refused(interval):
    with pytest.raises((TypeError, ValueError), match="interval="):
        watch_resources(interval)


@on_linux
def test_memory_that_processes_share_counts_once(run_python):
    """100 MiB are this process's and its descendants', and 100 MiB are only theirs."""
    done = run_python("""
        import os
        from asyncmon._probes.resources.process import ProcessTree

        def memory():
            return ProcessTree().read()["process/memory"] / 2**20

        ours = b"x" * 100 * 2**20
        before, (is_ready, ready), (has_ended, end) = memory(), os.pipe(), os.pipe()
        if not os.fork():
            os.close(end)
            theirs = b"y" * 100 * 2**20
            if os.fork() and os.fork() and os.fork():
                os.write(ready, b".")
            os.read(has_ended, 1)
            os._exit(0)
        os.read(is_ready, 1)
        print(memory() - before)
    """)
    assert 60 < float(done.stdout) < 140  # libraries are shared with other programs too


@on_linux
@pytest.mark.parametrize(("change", "grown"), [("copy", 100), ("free", 0)])
def test_pages_that_are_shared_no_more_count_before_their_turn(run_python, change, grown):
    """The fork copies them, or else the parent frees them and the fork keeps them."""
    done = run_python(f"""
        import mmap, os, time
        from types import SimpleNamespace
        from asyncmon._probes.resources import budget, process, sharing

        now = 0
        budget.time = sharing.time = SimpleNamespace(monotonic=lambda: now, thread_time=lambda: 0)
        data = bytearray(b"x") * 100 * 2**20
        (may_write, write), (has_written, written) = os.pipe(), os.pipe()
        if not os.fork():
            os.close(write)
            os.read(may_write, 1)
            for place in range(0, len(data), mmap.PAGESIZE):
                data[place] = 0
            os.write(written, b".")
            os.read(may_write, 1)
            os._exit(0)
        tree = process.ProcessTree()
        before = tree.read()["process/memory"]
        tree._sharing._in_turn.run = lambda job: None  # its next turn is minutes away
        if "{change}" == "copy":
            os.write(write, b".")
            os.read(has_written, 1)
        else:
            del data
        now += 1
        print((tree.read()["process/memory"] - before) / 2**20)
    """)
    assert float(done.stdout) == pytest.approx(grown, abs=20)


@on_linux
def test_before_sharing_is_measured_a_new_program_counts_and_a_fork_does_not(tree, monkeypatch):
    """In a large job, the next measurement may be many minutes away."""
    monkeypatch.setattr(tree._sharing, "_measure", lambda: None)

    def of_children():
        return tree.read()["process/memory"] - psutil.Process().memory_info().rss

    before = of_children()
    with child("held = b'x' * 100 * 2**20\nif not os.fork(): sys.stdin.read(); os._exit(0)"):
        assert 90 < (of_children() - before) / MIB < 160


@on_linux
def test_grandchildren_count(tree):
    with child("if not os.fork(): sys.stdin.read(); os._exit(0)") as started:
        tree.read()
        assert {started.pid, psutil.Process(started.pid).children()[0].pid} <= set(tree._children)


@on_linux
def test_a_childs_cpu_time_counts_once_though_it_ends(tree, monkeypatch):
    def cores_after_a_second():
        now[0] += 1
        tree.read()
        return tree._childrens_cores.value

    now = [0.0]
    monkeypatch.setattr(process, "time", Clock(now))
    tree.read()
    with child("while time.process_time() < 0.3: pass") as busy:
        spent = sum(psutil.Process(busy.pid).cpu_times()[:2])
        assert cores_after_a_second() == pytest.approx(spent, abs=0.1)
    assert cores_after_a_second() < 0.15


def test_a_grandchild_that_ends_during_a_reading_causes_no_spike(monkeypatch):
    now = [0.0]
    cores = process._Cores()
    monkeypatch.setattr(process, "time", Clock(now))
    found = []
    for seconds in (3600, 3602, 4, 3606, 3609):  # at the third, its hour is in nobody's account
        now[0] += 1
        cores.update(seconds)
        found.append(cores.value)
    assert found == [None, 2, 2, 2, 3]


def test_a_total_that_falls_by_rounding_alone_means_no_use(monkeypatch):
    now = [0.0]
    cores = process._Cores()
    monkeypatch.setattr(process, "time", Clock(now))
    for seconds in (0, 0.1 + 0.2, 0.3):
        now[0] += 1
        cores.update(seconds)
    assert cores.value == 0


class Clock:
    """Stands in for the module `time`. Each job costs a millisecond."""

    process_time = staticmethod(time.process_time)

    def __init__(self, now):
        self.monotonic = lambda: now[0]
        self.thread_time = (ms / 1000 for ms in range(10**9)).__next__


def test_a_costly_job_keeps_to_its_budget(monkeypatch):
    now = [0.0]
    runs = []
    monkeypatch.setattr(budget, "time", Clock(now))
    allowance = budget.Budget(1e-4)
    for now[0] in range(1000):
        allowance.run(lambda: runs.append(now[0]))
    assert runs[:3] == [0, 1, 2]
    assert len(runs) == pytest.approx(110, abs=2)


def forked_job(monkeypatch, seconds, *, faults, changes=(), new_forks=(), grows_from=0):
    """A job with a fork of 1 GiB, on a machine that gains 100 MiB a second from `grows_from` on.

    Returns the seconds at which it is measured early, for 0.1 s each time, and its readings.
    """
    now = [0]
    found = []
    clock = Clock(now)
    clock.thread_time = lambda: 0.1 * len(found)
    for module in (process, budget, sharing):
        monkeypatch.setattr(module, "time", clock)
    tree = process.ProcessTree()
    tree._for_children.run = lambda job: job()
    tree._sharing._in_turn.run = lambda job: now[0] or job()

    def forks(root, recursive):
        fork = mock.MagicMock(pid=-1 - sum(second <= now[0] for second in new_forks))
        fork.cpu_times.return_value = psutil.Process().cpu_times()
        return [fork]

    def measure():
        if now[0]:
            found.append(now[0])
        if now[0] and now[0] in changes:
            shared = (500 + len(found) % 2 * 200) * MIB
            tree._sharing._shared = dict.fromkeys(tree._sharing._shared, shared)

    monkeypatch.setattr(identity, "children_of", forks)
    monkeypatch.setattr(
        limits, "resident_on_machine", lambda: max(now[0] - grows_from, 0) * 100 * MIB
    )
    monkeypatch.setattr(sharing, "_guess_shared", lambda _: 1024 * MIB)
    monkeypatch.setattr(process, "_usage_of", lambda _: process._ProcessUsage(1, 0))
    monkeypatch.setattr(process, "size_of", lambda _: sharing.Size(1024 * MIB, faults * now[0]))
    monkeypatch.setattr(tree._sharing, "_measure", measure)
    return found, [tree.read() for now[0] in range(seconds)]


def early_measurements(*args, **options):
    return forked_job(*args, **options)[0]


def test_faults_are_looked_into_though_the_machines_total_stays_as_it_is(monkeypatch):
    found, readings = forked_job(monkeypatch, 50, faults=10**5, grows_from=50)
    assert (found, UNMEASURED in readings[-1]) == ([1, 3, 11, 43], False)


def test_false_alarms_do_not_put_off_one_that_the_machines_total_confirms(monkeypatch):
    assert early_measurements(monkeypatch, 22, faults=10**5, grows_from=20) == [1, 3, 11, 21]


def test_while_a_measurement_is_held_back_the_amount_in_doubt_is_told(monkeypatch):
    found, readings = forked_job(monkeypatch, 12, faults=10**5)
    assert (found, UNMEASURED in readings[1]) == ([1, 3, 11], False)
    in_doubt = [reading[UNMEASURED] / MIB for reading in readings[2:]]
    assert in_doubt == [100, 0, 100, 200, 300, 400, 500, 600, 700, 0]


def test_the_machines_resident_memory_is_its_anonymous_and_its_mapped_pages(tmp_path):
    sizes = {"Cached": 900, "AnonPages": 30, "Mapped": 4, "AnonHugePages": 20, "FilePmdMapped": 2}
    meminfo = tmp_path / "meminfo"
    meminfo.write_text("".join(f"{name}:   {size} kB\n" for name, size in sizes.items()))
    assert limits.resident_on_machine(meminfo) == 34 * 1024


def test_a_few_faults_bring_no_measurement_forward(monkeypatch):
    assert early_measurements(monkeypatch, 50, faults=1) == []


def test_faults_that_copy_nothing_are_looked_into_ever_more_rarely(monkeypatch):
    assert early_measurements(monkeypatch, 200, faults=10**5) == [1, 3, 11, 43, 171]


@pytest.mark.parametrize(
    ("news", "after"), [({"changes": [11]}, [11, 12, 14]), ({"new_forks": [15]}, [11, 15, 17])]
)
def test_a_change_or_a_new_fork_ends_the_backoff(monkeypatch, news, after):
    assert early_measurements(monkeypatch, 20, faults=10**5, **news) == [1, 3, *after]


def test_sharing_that_changes_all_the_time_is_measured_within_a_budget(monkeypatch):
    found = early_measurements(monkeypatch, 500, faults=10**5, changes=range(500))
    assert found[:10] == list(range(1, 11))
    assert len(found) == 12


@needs_fork
def test_a_forked_child_reports_only_its_own_and_importing_costs_nothing(run_python):
    done = run_python("""
        import gc, os, sys, asyncmon as mon

        def names():
            return len([series for series in mon.collect() if series.kind == "gauge"])

        assert not {"psutil", "torch"} & set(sys.modules)
        with mon.watch_resources():
            if pid := os.fork():
                os.waitpid(pid, 0)
        if not pid:
            print(names(), gc.callbacks)
            with mon.watch_resources():
                print(names() > 0, "torch" in sys.modules)
    """)
    assert done.stdout == "0 []\nTrue False\n"
