"""Under gevent, handlers may use the program's locks and queues, and a wait blocks no greenlet."""

import pytest

pytest.importorskip("gevent")

PATCHED = """
        import gevent.monkey; gevent.monkey.patch_all()
        import gevent, logging, os, queue, signal, threading, time
        import asyncmon as mon
        main_thread = threading.get_native_id()
"""


def test_handlers_gauges_and_warnings_run_on_the_programs_own_thread(run_python):
    done = run_python(f"""{PATCHED}
        threads = queue.Queue()
        def note(*_):
            threads.put(threading.get_native_id())
            return 1
        logging.getLogger("asyncmon").addFilter(lambda record: not note())
        mon.register_event_handler(note, threaded=True, match="threaded")
        mon.register_event_handler(note, match="window")
        mon.register_event_handler(lambda event: 1 / 0, match="failing")
        mon.emit("threaded")
        mon.emit("failing")
        mon.get_stat("window", window_size=0.01).add(1)
        seen = {{threads.get(timeout=60) for _ in range(3)}}
        mon.gauge("polled", note)
        print(seen | {{threads.get(timeout=60)}} == {{main_thread}})
    """)
    assert done.stdout == "True\n"


@pytest.mark.parametrize("work", ["mon.gauge('polled', note)", "warn('trouble')"])
def test_gauges_and_warnings_find_the_programs_thread_with_no_handler_registered(run_python, work):
    done = run_python(f"""{PATCHED}
        from asyncmon._runtime.warn import warn
        threads = []
        def note(*_):
            threads.append(threading.get_native_id())
            return 0
        logging.getLogger("asyncmon").addFilter(note)
        {work}
        while not threads:
            gevent.sleep(0.001)
        print(threads[0] == main_thread)
    """)
    assert done.stdout == "True\n"


def test_a_flush_lets_other_greenlets_run_and_returns_at_once_in_a_handler(run_python):
    done = run_python(f"""{PATCHED}
        released = threading.Event()
        def handler(event):
            mon.flush(None)
            released.wait()
        mon.register_event_handler(handler, threaded=True)
        mon.emit("e")
        gevent.spawn_later(0.05, released.set)
        print(mon.flush(60))
    """)
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize("end", ["", "os._exit(0)", "os.kill(os.getpid(), signal.SIGTERM)"])
def test_a_handler_gets_its_last_events_however_the_program_ends(run_python, end):
    done = run_python(
        f"""{PATCHED}
        mon.register_event_handler(lambda event: os.write(1, b"got"), threaded=True, match="e")
        with mon.track("run"):
            mon.emit("e")
            {end}
    """,
        check=False,
    )
    assert (done.stdout, done.stderr) == ("got", "")


def test_a_benchmark_with_several_callers_ends(run_python):
    done = run_python(f"""{PATCHED}
        from asyncmon.bench import ThroughputBenchmark
        bench = ThroughputBenchmark(lambda: time.sleep(0.001))
        bench.add_input()
        print(bench.benchmark(num_calling_threads=2, num_iters=20).num_iters)
    """)
    assert done.stdout == "20\n"


def test_a_handler_that_was_registered_before_the_patch_runs_on_the_programs_thread(run_python):
    done = run_python(f"""
        import asyncmon as mon
        seen = []
        mon.register_event_handler(lambda _: seen.append(threading.get_native_id()), threaded=True)
        {PATCHED}
        mon.emit("e")
        print(mon.flush(60), seen == [main_thread])
    """)
    assert done.stdout == "True True\n"


def test_a_handler_takes_all_its_events_in_one_turn_and_is_closed_there(run_python):
    done = run_python(f"""{PATCHED}
        class Handler(list):
            __call__ = list.append
            def close(self):
                print(threading.get_native_id() == main_thread)
        with mon.register_event_handler(handler := Handler(), threaded=True):
            for _ in range(1000):
                mon.emit("e")
            while not handler:
                gevent.sleep(0.001)
            print(len(handler))
    """)
    assert done.stdout == "1000\nTrue\n"


def test_the_log_goes_on_while_a_greenlet_blocks_the_others(run_python):
    done = run_python(f"""{PATCHED}
        sleep = gevent.monkey.get_original("time", "sleep")
        mon.register_event_handler(lambda event: None)
        with mon.track("run", stall_after=0.05) as tracking, mon.timer("stuck"):
            [log] = tracking.folder.glob("*.jsonl")
            while "asyncmon.stall" not in log.read_text():
                sleep(0.01)
    """)
    [told] = done.stderr.splitlines()
    assert told.startswith("asyncmon: stuck has run for")


def test_a_call_that_sigterm_cuts_short_holds_up_no_later_event(run_python):
    source = f"""{PATCHED}
        def handler(event):
            os.write(1, event.name.encode())
            if event.name == "a":
                begun.set()
                time.sleep(600)
        begun = threading.Event()
        mon.register_event_handler(handler, threaded=True, match="?")
        with mon.track("run"):
            mon.emit("a")
            mon.emit("b")
            begun.wait(60)
            os.kill(os.getpid(), signal.SIGTERM)
    """
    assert run_python(source, check=False).stdout == "ab"


def test_a_signal_handlers_exit_ends_the_program_though_it_lands_in_a_handler(run_python):
    source = f"""{PATCHED}
        import sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        mon.register_event_handler(lambda _: signal.raise_signal(signal.SIGTERM), threaded=True)
        mon.emit("e")
        time.sleep(60)
    """
    assert run_python(source, check=False).returncode == 7


@pytest.mark.parametrize(
    "end", ["", "mon.flush(); os._exit(0)", "os.kill(os.getpid(), signal.SIGTERM)"]
)
def test_windows_that_close_while_the_hub_is_stuck_reach_an_inline_handler(run_python, end):
    source = f"""{PATCHED}
        mon.register_event_handler(lambda event: os.write(1, b"got "), match=["a", "b"])
        with mon.track("run", window_size=0.01):
            mon.record_many({{"a": 1, "b": 1}})
            gevent.monkey.get_original("time", "sleep")(0.6)
            {end}
    """
    assert run_python(source, check=False).stdout == "got got "
