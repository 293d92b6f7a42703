import os

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


def test_a_child_reports_only_its_own_samples(run_python):
    done = run_python("""
        import asyncmon, os
        asyncmon.register_event_handler(
            lambda event: os.write(1, b"%d " % event.summary.count), threaded=True
        )
        stat = asyncmon.Stat("x", [asyncmon.COUNT], 1e6)
        for _ in range(5):
            stat.add(1.0)
        if os.fork() == 0:
            stat.add(1.0)
            assert asyncmon.collect()[0].summary.count == 1
        else:
            assert os.wait()[1] == 0
    """)
    assert done.stdout == "1 5 "


def test_a_child_leaves_alone_a_sink_that_it_never_used(run_python):
    done = run_python("""
        import asyncmon, os
        class Sink:
            def __call__(self, event): ...
            def close(self): os.write(1, b"closed ")
        for threaded in (False, True):
            asyncmon.register_event_handler(Sink(), threaded=threaded)
        asyncmon.emit("e")
        if os.fork():
            os.wait()
    """)
    assert done.stdout == "closed closed "


def test_fifty_children_forked_under_load_all_work(run_python):
    done = run_python("""
        import asyncmon as mon, os, queue, threading, time
        parent, sink_lock, closed = os.getpid(), threading.Lock(), queue.SimpleQueue()

        def sink(event):
            with sink_lock:  # as structlog's and logging's handlers have
                time.sleep(0.0005)
                if os.getpid() != parent:
                    closed.put(event)

        def stuck(event):
            threading.Event().wait()

        def load():
            while True:
                mon.emit("load")
                with mon.timer("busy"):
                    mon.record("x", 1.0)
                mon.unregister_event_handler(mon.register_event_handler(id))

        mon.configure(window_size=0.002)
        mon.register_event_handler(sink, threaded=True, capacity=8)
        mon.register_event_handler(stuck, threaded=True, capacity=8, match="load")
        for _ in range(2):
            threading.Thread(target=load, daemon=True).start()
        for _ in range(50):
            if os.fork() == 0:
                mon.record("x", 7.0)
                window = closed.get(timeout=30)
                in_flight = sum(each.in_flight for each in mon.collect())
                os._exit(0 if (window.summary.sum, in_flight, mon.flush()) == (7, 0, True) else 1)
            os.write(1, b"%d" % os.wait()[1])
        os._exit(0)
    """)
    assert done.stdout == "0" * 50


def test_a_child_does_not_log_a_stat_that_died_with_another_thread(run_python):
    done = run_python("""
        import asyncmon, os, threading
        asyncmon.register_event_handler(lambda event: os.write(1, b"window "))
        local, ready = threading.local(), threading.Event()
        def own_a_stat():
            local.stat = asyncmon.Stat("x", [], 1e6)
            local.stat.add(1.0)
            ready.set()
            threading.Event().wait()
        threading.Thread(target=own_a_stat, daemon=True).start()
        ready.wait()
        if os.fork():
            os.wait()
    """)
    assert done.stdout == "window "


def test_a_child_resets_its_layers_from_the_bottom_up_though_one_hook_fails(run_python):
    done = run_python("""
        import os, sys
        from asyncmon._runtime.lifecycle import Layer, after_fork

        for layer in reversed(Layer):
            after_fork(layer, lambda name=layer.name: print(name, flush=True))
        after_fork(Layer.EVENTS, lambda: 1 / 0)
        sys.excepthook = lambda *error: print("the program's own hook", flush=True)
        if os.fork() == 0:
            os._exit(0)
        os.wait()
    """)
    assert done.stdout.split() == ["RUNTIME", "EVENTS", "METRICS", "FEATURES", "CHILDREN"]
    assert "ZeroDivisionError" in done.stderr


def test_ctrl_c_as_a_child_begins_to_reset_costs_it_no_hook(run_python):
    done = run_python("""
        import _thread, multiprocessing.util, os, random, logging
        os.register_at_fork(after_in_child=_thread.interrupt_main)  # just ahead of ours
        from asyncmon._runtime.lifecycle import Layer, after_fork

        after_fork(Layer.FEATURES, lambda: print("reset", flush=True))
        if os.fork() == 0:
            if os.fork() == 0:
                os._exit(0)
            os.wait()
            os._exit(0)
        os.wait()
    """)
    assert "_reset_child" in done.stderr
    assert done.stdout.split() == ["reset", "reset"]
