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
