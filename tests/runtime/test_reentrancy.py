import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncmon._runtime import lock as lock_module
from asyncmon._runtime.backlog import Backlog
from asyncmon._runtime.lock import DeferringLock

INTERRUPTERS = {
    "signal": """
def on_alarm(*_):
    interrupt()
    if armed: signal.setitimer(signal.ITIMER_REAL, 1e-4)
signal.signal(signal.SIGALRM, on_alarm)
signal.setitimer(signal.ITIMER_REAL, 1e-4)
""",
    "gc callback": """
gc.callbacks.append(lambda phase, info: interrupt())
gc.set_threshold(3, 0)  # without the 0, free-threaded Python hardly ever collects
""",
    "__del__": """
class Garbage:
    def __init__(self): self.me = self
    def __del__(self):
        interrupt()
        if armed: Garbage()
Garbage()
gc.set_threshold(3, 0)  # without the 0, free-threaded Python hardly ever collects
""",
}


@pytest.mark.parametrize("interrupter", INTERRUPTERS)
def test_recording_from_code_that_interrupts_the_library_is_exact(run_python, interrupter):
    done = run_python(f"""
import asyncmon as mon, gc, signal
# Collections can log during each of a handler's calls. That loop is wanted here.
mon._events.delivery.queued.MAX_CHAIN_DEPTH = mon._events.delivery.dispatch.MAX_CHAIN_DEPTH = 10**6
mon._events.delivery.dispatch.MAX_CHAIN_EVENTS = 10**7
armed, interruptions, inline, queued, windows, inside = True, [], [], [], [], []
mon.configure(window_size=0.002)
mon.register_event_handler(lambda event: inline.append(1), match="e")
mon.register_event_handler(lambda event: queued.append(1), match="e", threaded=True, capacity=10**7)
mon.register_event_handler(windows.append, match=mon.STAT_EVENT)
limited = mon.Stat("stepped", [mon.SUM], "step")

def work():
    with mon.timer("t"):
        mon.record("x", 1.0)
        limited.add(1, weight=2)
        mon.emit("e")
        mon.counter("c").inc()
        mon.gauge("g").inc()

def interrupt():
    inside.append(1)
    if armed and len(interruptions) < 50_000:
        interruptions.append(1)
        work()
    inside.pop()
{INTERRUPTERS[interrupter]}
rounds = 0
while rounds < 10_000 or len(interruptions) < 500:
    rounds += 1
    work()
    mon.step(rounds)
armed = False
signal.setitimer(signal.ITIMER_REAL, 0)  # Python would complain of a handler that has just gone
gc.disable()
while inside:  # an interruption on another thread
    pass
for stat in (limited, mon.get_stat("x"), mon.get_stat("t")):
    stat.close_window()
assert mon.flush(60)
counts = [sum(w.summary.count for w in windows if w.stat == name) for name in ("x", "t", "stepped")]
counts += [mon.counter("c").value, mon.gauge("g").value]
print({{len(inline), len(queued), *counts}} == {{rounds + len(interruptions)}} or (len(inline), len(queued), counts, rounds + len(interruptions)))
""")  # noqa: E501
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_ctrl_c_anywhere_leaves_the_library_working(run_python):
    done = run_python("""
        import asyncmon as mon, signal, threading
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        mon.configure(window_size="step")
        seen, landed = [], 0
        inline = mon.register_event_handler(lambda event: None)
        mon.register_event_handler(seen.append, threaded=True, match="last")
        for attempt in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + attempt * 1e-7)
                for step in range(2000):
                    mon.record("x", 1)
                    mon.emit("e")
                    mon.step(step)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as error:
                landed += error.__traceback__.tb_next is not None  # inside the library
        def last():
            mon.record("last", 1)
            mon.step(0)
        other = threading.Thread(target=last)
        other.start()
        other.join()
        last()
        print(mon.flush(60), len(seen), inline.statistics().pending, landed > 200)
    """)
    assert done.stdout == "True 2 0 True\n"


def test_a_holder_that_waits_for_the_caller_does_not_deadlock_it(monkeypatch):
    monkeypatch.setattr(lock_module, "_PATIENCE", 0.01)
    lock, order = DeferringLock(), []

    def finalizer():
        other = threading.Thread(target=lock.run, args=(order.append, "other"))
        other.start()
        other.join()
        order.append("holder")

    lock.run(finalizer)
    assert order == ["holder", "other"]


def test_a_finalizer_may_log_during_a_threads_first_event(bus, monkeypatch):
    interruptions, seen = ["inner"], []

    def interrupted_backlog():
        if interruptions:
            bus.emit(interruptions.pop())
        return Backlog()

    bus.register_event_handler(lambda event: seen.append(event.name))
    monkeypatch.setattr("asyncmon._runtime.backlog.Backlog", interrupted_backlog)
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(bus.emit, "outer").result()
    assert seen == ["inner", "outer"]
