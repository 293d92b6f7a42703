import sys

import pytest

SINK = """
import asyncmon, os, sys, threading

class Sink:
    threaded = True
    def __call__(self, event):
        os.write(1, f"{getattr(event, 'stat', event.name)}\\n".encode())
    def close(self):
        os.write(1, b"closed\\n")
"""


def test_importing_is_silent_and_starts_and_imports_nothing_extra(run_python):
    done = run_python("""
        import sys, threading, asyncmon
        extras = {"torch", "rich", "typer", "trio", "pytest", "tensorboard", "prometheus_client"}
        assert not extras & sys.modules.keys() and len(sys._current_frames()) == 1
    """)
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.parametrize("threaded", [True, False])
def test_the_last_window_is_written_and_the_sink_closed(run_python, threaded):
    done = run_python(
        f"{SINK}asyncmon.register_event_handler(Sink(), threaded={threaded})\n"
        "bus = asyncmon.Bus(); bus.register_event_handler(Sink()); bus.emit('a')\n"
        "bus.flush(); del bus\n"
        "asyncmon.get_stat('last', window_size=1e6).add(1); sys.exit(3)",
        check=False,
    )
    assert (done.returncode, done.stderr) == (3, "")
    assert sorted(done.stdout.split()) == ["a", "closed", "closed", "last"]


def test_all_is_written_where_no_thread_can_start_at_exit(run_python):
    done = run_python(f"""{SINK}
import atexit, warnings
warnings.simplefilter('ignore', DeprecationWarning)  # of a fork among threads
def refuse(*args):
    raise RuntimeError("can't create new thread at interpreter shutdown")
atexit.register(setattr, asyncmon._runtime.native, "start_new_thread", refuse)
asyncmon.register_event_handler(Sink())
if is_parent := os.fork():
    os.wait()
asyncmon.record("parent" if is_parent else "child", 1)
""")
    assert (done.stdout.split(), done.stderr) == (["child", "closed", "parent", "closed"], "")


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="it starts no thread at exit")
def test_stuck_handlers_hold_up_neither_exit_nor_the_other_sinks(run_python):
    done = run_python(
        f"{SINK}asyncmon._runtime.lifecycle.EXIT_TIMEOUT = 1\n"
        "def stuck(event): threading.Event().wait()\n"
        "asyncmon.register_event_handler(stuck, threaded=True, match='e')\n"
        "asyncmon.register_event_handler(Sink())\n"
        "other = asyncmon.Bus(); other.register_event_handler(stuck); other.record('x', 1)\n"
        "for _ in range(3): asyncmon.emit('e')"
    )
    assert done.stdout.split() == ["e", "e", "e", "closed"]
    assert "3 events were not delivered to handler stuck" in done.stderr
    assert "1 events were not delivered to the dispatcher of closed windows" in done.stderr


def test_an_async_handler_that_nobody_ran_gets_one_warning(run_python):
    done = run_python("""
        import asyncmon
        async def alert(event): ...
        asyncmon.register_event_handler(alert)
        asyncmon.emit("a"); asyncmon.emit("b")
    """)
    (line,) = done.stderr.splitlines()
    assert "2 events were not delivered to handler alert" in line
    assert "running()" in line


def test_an_event_logged_after_the_shutdown_is_not_lost_in_silence(run_python):
    done = run_python(
        f"import atexit; atexit.register(lambda: asyncmon.emit('late')){SINK}"
        "asyncmon.register_event_handler(Sink())"
    )
    assert "handler Sink missed events logged after the shutdown" in done.stderr


def test_multiprocessing_children_deliver_once(run_python):
    done = run_python(f"""{SINK}
import multiprocessing
asyncmon.register_event_handler(Sink())

def child(method):
    asyncmon.emit(method)
    asyncmon.record(method + ".window", 1)

if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        process = multiprocessing.get_context(method).Process(target=child, args=(method,))
        process.start()
        process.join()
""")
    expected = [name + end for name in ("fork", "spawn", "forkserver") for end in ("", ".window")]
    assert [line for line in done.stdout.split() if line != "closed"] == expected


def test_what_a_handler_records_during_the_last_drain_is_written(run_python):
    done = run_python(
        f"{SINK}asyncmon.register_event_handler(Sink())\n"
        "asyncmon.register_event_handler(lambda event: asyncmon.record('b', 1), match='a')\n"
        "asyncmon.record('a', 1)"
    )
    assert done.stdout.split() == ["a", "b", "closed"]


def test_a_spawned_childs_last_window_can_still_go_into_a_queue(run_python):
    done = run_python("""
        import asyncmon, multiprocessing
        def child(queue):
            asyncmon.register_event_handler(queue.put)
            asyncmon.emit("hello")
            asyncmon.record("loss", 1)
        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            context.Process(target=child, args=(queue := context.Queue(),)).start()
            print(queue.get(timeout=60).name, queue.get(timeout=60).stat)
    """)
    assert done.stdout == "hello loss\n"


def test_a_pool_worker_holds_no_event_back(run_python):
    done = run_python("""
        import asyncmon, multiprocessing, queue
        asyncmon._events.delivery.mailbox._GATHER_SECONDS = 1000

        class Sink(queue.SimpleQueue):
            def handle_batch(self, events):
                self.put(events[0].name)

        asyncmon.register_event_handler(sink := Sink(), threaded=True)

        def job(name):
            asyncmon.emit(name)
            return sink.get(timeout=30)

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*pool.map(job, "abc"))
    """)
    assert done.stdout == "a b c\n"


def test_the_last_flush_waits_for_a_window_that_is_just_closing(run_python):
    done = run_python("""
        import atexit, threading, time
        atexit.register(time.sleep, 0.3)
        import asyncmon
        from asyncmon._runtime import scheduler
        scheduler._LONGEST_CALLS = 30
        asyncmon.register_event_handler(lambda event: print(event.name))
        began = threading.Event()
        def close_slowly():
            began.set()
            time.sleep(0.2)
            asyncmon.emit("window")
        scheduler.call_at(0, close_slowly)
        began.wait()
    """)
    assert (done.stdout, done.stderr) == ("window\n", "")


def test_a_gauge_closes_no_window_behind_the_last_flush(run_python):
    done = run_python("""
        import atexit, time
        atexit.register(time.sleep, 0.3)  # it runs after asyncmon's hook, and outlasts many windows
        import asyncmon
        asyncmon.configure(window_size=0.001)
        asyncmon.register_event_handler(lambda event: None)
        asyncmon.gauge("set").set(1)
        assert asyncmon.gauge("polled", lambda: 1).value == 1
    """)
    assert done.stderr == ""
