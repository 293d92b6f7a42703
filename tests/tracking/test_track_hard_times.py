"""A run is whole, whatever its process goes through."""

import faulthandler
import itertools
import json
import os
import signal
import sys

import pytest

import asyncmon as mon
from asyncmon.runs import load
from asyncmon.sinks import read_events
from tests.runs.real import codes
from tests.runtime.test_interrupts import interrupt_at

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals, fork and /proc")


def last_line(folder):
    [log] = folder.glob("*.jsonl")
    return json.loads(log.read_text().splitlines()[-1])


# The interrupt may be raised as a generator is closed, where no real one can land.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_ctrl_c_at_any_point_the_log_has_an_end_and_the_next_track_works(tmp_path):
    def is_interrupted(point, folder):
        tracking = mon.track(folder, window_size="step", resource_interval=None)

        def run():
            with tracking:
                mon.record_many({"interrupted/loss": 1}, step=0)

        return interrupt_at(point, run)

    assert not is_interrupted(10**9, tmp_path / "warm")
    originals = [signal.pthread_sigmask, os.kill, os.execv, faulthandler.enable]
    statuses = set()
    whole_runs = 0
    for point in itertools.count(step=17):
        folder = tmp_path / str(point)
        whole_runs = 0 if is_interrupted(point, folder) else whole_runs + 1
        if whole_runs == 3:
            break
        with mon.track(tmp_path / f"after{point}", resource_interval=None) as after:
            mon.record("interrupted/loss", 5)
        assert last_line(after.folder)["status"] == "ok"
        for log in folder.glob("*.jsonl"):
            ends = [event for event in read_events(log) if event.name == "asyncmon.run.end"]
            assert len(ends) == 1, point
            statuses.add(ends[0].data["status"])
    assert point > 100
    assert [signal.pthread_sigmask, os.kill, os.execv, faulthandler.enable] == originals
    assert statuses == {"cancelled", "ok"}


@pytest.mark.parametrize("pause", [0, 0.002, 0.01])
def test_a_second_ctrl_c_does_not_cost_the_end_event(run_job, pause):
    done, run = run_job(f"""
        def twice():
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep({pause})
            os.kill(os.getpid(), signal.SIGINT)

        with mon.track("run"):
            train()
            threading.Thread(target=twice, daemon=True).start()
            time.sleep(60)
    """)
    assert (run.status, run.summary("loss").count) == ("cancelled", 6), done.stderr


@pytest.mark.parametrize(
    ("ending", "exit_code", "fields"),
    [
        ("signal.raise_signal(signal.SIGHUP)", -signal.SIGHUP, {"signal": "SIGHUP"}),
        ("os.execve('/bin/true', ['true'], {})", 0, {"program": "true"}),
        ("os.execlp('false', 'false')", 1, {"program": "false"}),
        ("os._exit(3)", 3, {"status": "failed", "error": "SystemExit: 3"}),
    ],
)
def test_a_sudden_end_loses_no_sample(run_job, tmp_path, ending, exit_code, fields):
    done, run = run_job(f"""
        with mon.track("run"):
            train()
            {ending}
    """)
    assert (done.returncode, done.stderr, run.summary("loss").count) == (exit_code, "", 6)
    assert last_line(tmp_path / "run").items() >= ({"status": "terminated"} | fields).items()


def test_the_end_is_the_last_line_though_threads_go_on_and_losses_are_untold(run_job, tmp_path):
    _, run = run_job("""
        def chatter():
            while True:
                mon.emit("chatter")
                time.sleep(0.0001)
        with mon.track("run"):
            mon.register_event_handler(lambda event: 1 / 0, match="bad")
            threading.Thread(target=chatter, daemon=True).start()
            for _ in range(50):
                mon.emit("bad")
            sigterm()
    """)
    [log] = (tmp_path / "run").glob("*.jsonl")
    failures = [
        event.data["count"] for event in read_events(log) if event.name == "asyncmon.failed"
    ]
    assert (last_line(tmp_path / "run")["event"], sum(failures)) == ("asyncmon.run.end", 50)
    assert run.status == "terminated"


def test_the_run_goes_on_after_an_exec_that_fails(run_job):
    done, run = run_job("""
        with mon.track("run"):
            mon.record("loss", 1)
            try:
                os.execv("/bin/true", ["true", "x" * 2**20])
            except OSError:
                mon.record("loss", 2)
    """)
    assert (done.stderr, run.status, run.summary("loss").sum) == ("", "ok", 3)


def test_a_disk_that_hangs_at_the_end_is_told_of_in_full_and_gets_all_when_it_returns(run_job):
    done, run = run_job("""
        import fcntl, glob
        from asyncmon._tracking import session
        session.DRAIN_TIMEOUT = session.AFTER_CTRL_C = 0.1
        no_probes = dict.fromkeys(["stall_after", "blocked_after", "resource_interval"])
        with mon.track("run", sample_interval=None, **no_probes):  # which would add events
            assert mon.flush()
            hang = open(glob.glob("run/*.jsonl")[0])
            fcntl.flock(hang, fcntl.LOCK_EX)
            for number in range(300):
                mon.emit("item")
        hang.close()
    """)
    assert done.stderr.startswith("301 events have not reached attempt1-")  # with the end event
    assert (run.status, run.to_dict()["events"]["item"]) == ("ok", 300)


def test_a_script_that_closes_all_descriptors_loses_nothing_and_gets_none_of_it(run_job, tmp_path):
    done, run = run_job("""
        with mon.track("run"):
            mon.emit("item")
            mon.flush()
            ours = [int(name) for name in os.listdir("/proc/self/fd") if int(name) > 2]
            os.closerange(3, 1024)
            mine = os.open("mine", os.O_WRONLY | os.O_CREAT)
            for number in ours:
                os.dup2(mine, number)
            train()
        for number in ours:
            os.fstat(number)
    """)
    assert (done.returncode, done.stderr, (tmp_path / "mine").read_text()) == (0, "", "")
    assert (run.status, run.summary("loss").count) == ("ok", 6)


def test_a_script_that_closes_all_descriptors_again_and_again_loses_nothing(run_job):
    done, run = run_job("""
        with mon.track("run"):
            for _ in range(6):
                mon.emit("item")
                mon.flush()
                os.closerange(3, 4096)
            mon.emit("item")
    """)
    assert (done.stderr, run.status, run.to_dict()["events"]["item"]) == ("", "ok", 7)


@pytest.mark.parametrize("closed", ["_childrens[0]", "_file"])
def test_a_childs_crash_counts_once_though_a_file_was_closed_amid_a_beat(run_job, closed):
    _, run = run_job(f"""
        from asyncmon._tracking import session
        with mon.track("run"):
            keeper = session.current()._witness._keeper
            def close_and_open():
                os.close(keeper.{closed}.descriptor.number)
                keeper._open_files()
            keeper._post(close_and_open)
            keeper._queue.wait(60)
            child = multiprocessing.get_context("fork").Process(target=os.abort)
            child.start()
            child.join()
    """)
    [finding] = run.findings
    assert finding.message.startswith("A child process crashed")


def test_a_script_may_have_a_module_called_resource(run_job, tmp_path):
    (tmp_path / "resource.py").write_text("")
    done, run = run_job("""
        with mon.track("run"):
            train()
    """)
    assert (done.stderr, run.status, run.summary("loss").count) == ("", "ok", 6)


@pytest.mark.parametrize("reader", ["resources.limits._read", "sampling.threads.Threads.look"])
@pytest.mark.parametrize(
    "closing", ["os.closerange(3, 1024)", "os.dup2(1, 100)", "close_each(range(100, 200))"]
)
def test_closing_descriptors_waits_for_a_file_that_a_probe_has_open(run_job, reader, closing):
    done, _ = run_job(f"""
        import contextlib, pkgutil, threading
        from asyncmon._runtime import gate, threads
        gate._PATIENCE = 60
        def close_each(numbers):
            for number in numbers:
                with contextlib.suppress(OSError):
                    os.close(number)
        path, _, name = "asyncmon._probes.{reader}".rpartition(".")
        owner = pkgutil.resolve_name(path)
        read = getattr(owner, name)
        opened, closed = threading.Event(), threading.Event()
        def read_slowly(*args):
            if threads.is_ours() and not opened.is_set():
                number = os.open("/proc/self/stat", os.O_RDONLY)
                opened.set()
                time.sleep(0.2)
                os.close(number)
                closed.set()
            return read(*args)
        setattr(owner, name, read_slowly)
        with mon.track("run"):
            opened.wait()
            {closing}
            print(closed.is_set())
    """)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_folder_that_is_renamed_takes_its_run_along(tmp_path):
    with mon.track(tmp_path / "a", window_size="step") as tracking:
        for step in range(20):
            if step == 10:
                mon.flush()
                (tmp_path / "a").rename(tmp_path / "best")
            mon.record_many({"moved/loss": 1}, step=step)
    assert [path.name for path in tmp_path.iterdir()] == [tracking.folder.name] == ["best"]
    run = load(tmp_path / "best")
    assert (run.status, run.summary("moved/loss").count, run.warnings) == ("ok", 20, [])


BUSY_LOOP = """
    import anyio
    async def main():
        async with mon.track("run", blocked_after=1.5):
            for turn in range({turns}):
                busy_until = time.thread_time() + 0.0004
                while time.thread_time() < busy_until:
                    pass
                for _ in range({events}):
                    mon.emit("item")
                await anyio.sleep(0)
    anyio.run(main, backend="{backend}")
"""


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_busy_loop_drops_no_event_and_is_not_called_blocked(run_job, backend):
    """Its short turns keep the GIL from other threads, and it logs more than a mailbox holds."""
    pytest.importorskip(backend)
    done, run = run_job(BUSY_LOOP.format(turns=6000, events=20, backend=backend))
    assert (done.stderr, codes(run)) == ("", [])
    assert run.to_dict()["events"]["item"] == 120_000


def test_a_busy_loop_that_logs_nothing_lets_the_watchdog_have_its_turns(run_job):
    done, run = run_job(BUSY_LOOP.format(turns=7500, events=0, backend="asyncio"))
    assert (done.stderr, codes(run)) == ("", [])
    assert run.summary("asyncmon.loop.lag").count >= 10


@pytest.mark.parametrize("place", ["", "    "], ids=["before", "inside"])
def test_under_gevent_windows_close_on_time_and_nothing_is_lost(run_python, tmp_path, place):
    pytest.importorskip("gevent")
    patch = "import gevent.monkey; gevent.monkey.patch_all()"
    done = run_python(f"""
        {"" if place else patch}
        import time, asyncmon as mon
        with mon.track("run", window_size=0.05):
            {patch if place else ""}
            import gevent
            windows = []
            mon.register_event_handler(windows.append, match="work")
            def work():
                with mon.timer("work"):
                    time.sleep(0.01)
            gevent.joinall([gevent.spawn(work) for _ in range(100)])
            while not windows:
                time.sleep(0.01)
    """)
    run = load(tmp_path / "run")
    assert (done.stderr, run.status, run.summary("work").count) == ("", "ok", 100)


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 15); time.sleep(60)"])
def test_a_window_that_another_thread_has_just_closed_is_logged_before_the_end(run_job, ending):
    _, run = run_job(f"""
        import threading
        from asyncmon._metrics.series import publishing
        publishing._PATIENCE = 60
        publish = publishing.Publisher._publish
        has_closed = threading.Event()
        def publish_late(*args):
            if threading.current_thread().name == "closer":
                has_closed.set()
                time.sleep(0.3)
            publish(*args)
        publishing.Publisher._publish = publish_late
        def close():
            mon.record("loss", 1)
            mon.step(1)
        with mon.track("run", window_size="step"):
            threading.Thread(target=close, name="closer").start()
            has_closed.wait()
            {ending}
    """)
    assert run.summary("loss").count == 1


@pytest.mark.parametrize("call", ["main()", "asyncio.run(on_loop())"])
def test_the_end_waits_for_windows_behind_an_inline_handler_but_not_for_later_ones(run_job, call):
    _, run = run_job(f"""
        import asyncio, itertools, threading
        from asyncmon._metrics.series import publishing
        publishing._PATIENCE = 3600
        has_closed = threading.Event()
        def hold_up(event):
            if threading.current_thread().name == "closer":
                has_closed.set()
                time.sleep(0.3)
        def close():
            for step in itertools.count():
                mon.record("later" if step else "first", 1)
                mon.step(step)
        mon.register_event_handler(hold_up, match=["first", "later"])
        def main():
            with mon.track("run", window_size="step"):
                threading.Thread(target=close, name="closer", daemon=True).start()
                has_closed.wait()
        async def on_loop():
            main()
        {call}
    """)
    assert run.summary("first").count == 1


def test_a_thread_that_waited_for_the_loop_is_waited_for_again_after_the_run(run_job):
    done, _ = run_job("""
        import asyncio, threading
        from asyncmon._metrics.series import publishing
        has_closed, is_loop_free, has_handled = (threading.Event() for _ in range(3))
        def hold_up(event):
            has_closed.set()
            is_loop_free.wait()
            time.sleep(0.3)
            has_handled.set()
        def close():
            mon.record("first", 1)
            mon.step(1)
        async def main():
            with mon.track("run", window_size="step"):
                threading.Thread(target=close).start()
                has_closed.wait()
        mon.register_event_handler(hold_up, match="first")
        asyncio.run(main())
        publishing._PATIENCE = 60
        is_loop_free.set()
        with mon.track("later"):
            print(has_handled.is_set())
    """)
    assert done.stdout == "True\n"
