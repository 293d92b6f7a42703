"""Nothing that the host's logging, disks or threads do can hang a caller or hide a loss."""

import logging
import threading

import pytest

from asyncmon import Bus


def test_recording_never_runs_the_hosts_logging_code(bus):
    resume, threads = threading.Event(), []

    class Stuck(logging.Handler):
        def emit(self, record):
            threads.append(threading.current_thread())
            assert resume.wait(100)

    logging.getLogger("asyncmon").addHandler(stuck := Stuck())
    try:
        bus.register_event_handler(lambda event: 1 / 0)
        bus.emit("host safety", odd=object())
        bus.record_many({"host safety": "text"})
        with bus.timer("host safety") as timer:
            timer.labels[1] = "no name"
        assert bus.flush(0.01)
    finally:
        resume.set()
        assert bus.flush(60)
        logging.getLogger("asyncmon").removeHandler(stuck)
    assert len(threads) == 4
    assert threading.current_thread() not in threads


def test_losses_are_told_at_exit_if_dictconfig_has_switched_the_logger_off(run_python):
    done = run_python("""
        import asyncmon as mon, logging.config
        logging.config.dictConfig({"version": 1})
        mon.register_event_handler(lambda event: 1 / 0)
        for _ in range(7):
            mon.emit("e")
    """)
    assert "ZeroDivisionError" in done.stderr
    assert "7 failed of 7 events" in done.stderr


def test_a_logger_that_was_silenced_on_purpose_stays_silent(run_python):
    done = run_python("""
        import asyncmon as mon, logging
        logging.getLogger("asyncmon").setLevel("CRITICAL")
        mon.register_event_handler(lambda event: 1 / 0)
        mon.emit("e")
    """)
    assert done.stderr == ""


def test_dropped_buses_keep_few_threads_and_lose_nothing(run_python):
    done = run_python("""
        import asyncmon as mon, sys, time
        seen = []
        for number in range(200):
            bus = mon.Bus()
            bus.configure(window_size=0.05)
            bus.register_event_handler(seen.append, threaded=True)
            bus.record("x", 1.0)
        while len(seen) < 200 or len(sys._current_frames()) > 10:
            time.sleep(0.01)
    """)
    assert done.stderr == ""


def test_many_buses_share_the_threads_that_dispatch_their_windows():
    threads, all_came = set(), threading.Semaphore(0)
    buses = [Bus() for _ in range(200)]
    handler = lambda event: (threads.add(threading.current_thread()), all_came.release())  # noqa: E731
    handles = [bus.register_event_handler(handler) for bus in buses]
    for bus in buses:
        bus.get_stat("x", window_size=0.05).add(1)
    assert all(all_came.acquire(timeout=60) for _ in buses)
    for bus, handle in zip(buses, handles, strict=True):
        bus.unregister_event_handler(handle)
    assert len(threads) < 20


def test_one_buss_stuck_handler_holds_up_no_other_bus(bus, paused):
    other, came = Bus(), threading.Event()
    bus.register_event_handler(paused, threaded=False)
    bus.get_stat("x", window_size=0.001).add(1)
    assert paused.entered.wait(60)
    with other.register_event_handler(lambda event: came.set()):
        other.get_stat("x", window_size=0.001).add(1)
        assert came.wait(60)


def test_under_gevent_a_forked_child_has_only_its_own_threads(run_python):
    pytest.importorskip("gevent")
    done = run_python("""
        from gevent import monkey
        monkey.patch_all()
        import asyncmon as mon, os, queue, time
        mon._runtime.jobs._LINGER = 0.05
        sums = queue.Queue()
        mon.configure(window_size=0.01)
        mon.register_event_handler(lambda event: sums.put(event.summary.sum), threaded=True)
        mon.record("x", 1)
        print(sums.get(timeout=60), flush=True)
        if pid := os.fork():
            os.waitpid(pid, 0)
        else:
            time.sleep(0.2)  # the parent's idle thread would end in this time
            mon.record("x", 2)
            print(sums.get(timeout=60), sums.qsize())
    """)
    assert (done.stdout, done.stderr) == ("1.0\n2.0 0\n", "")


def test_the_most_series_allowed_all_reach_the_log_at_a_step_and_at_exit(run_python, tmp_path):
    done = run_python("""
        import asyncmon as mon
        from asyncmon.sinks import JsonlSink
        mon.configure(window_size="step")
        mon.register_event_handler(JsonlSink("run.jsonl"))
        stats = [mon.get_stat(f"n{i // 1000}", labels={"k": i % 1000}) for i in range(99_000)]
        for stat in stats:
            stat.add(1.0)
        mon.step(0)
        mon.emit("stepped")
        assert mon.flush(80)
        for stat in stats:
            stat.add(2.0)
    """)
    log = (tmp_path / "run.jsonl").read_text()
    counts = [log.count(text) for text in ('"sample":1.0', '"stepped"', '"sample":2.0')]
    assert (counts, done.stderr) == ([99_000, 1, 99_000], "")
