import json
import multiprocessing
import socket
import sys
from multiprocessing.pool import ThreadPool

import msgspec
import pytest

from asyncmon.remote._messages import MessageReader, with_length
from asyncmon.remote._workers import protocol
from asyncmon.training import worker_initializer

METHODS = multiprocessing.get_all_start_methods()
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGTERM")

PRELUDE = """
import json, multiprocessing, os, signal, sys
import asyncmon as mon
from asyncmon._runtime import lifecycle
from asyncmon.training import worker_initializer
from asyncmon.remote._workers import protocol
from asyncmon.remote._workers import worker

protocol.PATIENCE = lifecycle.EXIT_TIMEOUT = 20  # for a loaded machine
mon.configure(window_size="step")
SIZES = mon.Stat("size", [mon.SUM], "step")

def work(n):
    mon.record("value", n, labels={"odd": n % 2})
    SIZES.add(n)
    with mon.timer("work"):
        mon.step(n)

def show(event):
    os.write(1, json.dumps([event.step, event.labels, event.unit, event.data]).encode() + b"\\n")

def count(name):
    return sum(each.summary.count for each in mon.collect() if each.name == name)
"""


@posix_only
@pytest.mark.parametrize("method", METHODS)
def test_a_terminated_pool_delivers_each_sample_once(run_python, method):
    done = run_python(
        PRELUDE
        + """
if __name__ == "__main__":
    mon.register_event_handler(show)
    SIZES.add(1000)
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(2, initializer=worker_initializer()) as pool:
        pool.map(work, range(100))
    mon.step(7)
""",
        method,
    )
    steps, labels, units, data = zip(*map(json.loads, done.stdout.splitlines()), strict=True)
    assert steps == (7,) * 4
    assert {"size.sum": 5950} in data
    assert data[labels.index({"odd": "1"})]["value.sum"] == 2500
    assert data[labels.index({"odd": "0"})]["value.count"] == 50
    assert data[units.index("s")]["work.count"] == 100
    assert "work.p99" in data[units.index("s")]
    assert done.stderr == ""


@posix_only
def test_samples_arrive_however_the_workers_live_and_end(run_python):
    done = run_python(
        PRELUDE
        + """
import ctypes, time
from concurrent.futures import ProcessPoolExecutor
fork, init = multiprocessing.get_context("fork"), worker_initializer()

def child(then):
    init(), init()
    work(1)
    then()

def run(then, start=child):
    process = fork.Process(target=start, args=(then,))
    process.start()
    return process

def grandchild():
    inner = worker_initializer()
    run(None, lambda _: (inner(), work(1))).join()

def keep_the_gil():
    libc = ctypes.PyDLL(None)  # its calls keep the GIL
    libc.write(pipe[1], b"x", 1)
    signal.alarm(80)  # in case the test fails
    sum(range(10**15))

with ProcessPoolExecutor(2, fork, init) as pool:
    list(pool.map(work, range(10)))
    assert init.flush(None) and count("work") == 10, "living workers"
with fork.Pool(1, init, maxtasksperchild=1) as pool:
    pool.map(work, range(5), chunksize=1)
assert count("work") == 15, "replaced workers"
run(lambda: sys.exit(3)).join()
assert count("work") == 16, "an exit"
run(grandchild).join()
assert count("work") == 18, "a grandchild"

ready, pipe = fork.Barrier(2, timeout=80), os.pipe()
for then in (lambda: (os.write(pipe[1], b"x"), time.sleep(80)), keep_the_gil):
    process = run(lambda: (ready.wait(), ready.wait(), then()))
    ready.wait()
    assert init.flush(None)
    ready.wait()
    os.read(pipe[0], 1)
    protocol.PATIENCE = 0.5  # in the parent, which then kills the worker
    process.terminate()
    process.join()
    assert process.exitcode in (-signal.SIGTERM, -signal.SIGKILL)
    protocol.PATIENCE = 20
assert init.flush(None) and count("work") == 20, "terminated workers"

mon.step(0)
mon.register_event_handler(show, match="size")
pool = fork.Pool(1, init)
pool.map(work, [42])
"""
    )
    assert json.loads(done.stdout)[3] == {"size.sum": 42}, "a pool that is left open at exit"


@posix_only
def test_sigterm_may_come_at_any_point_of_a_workers_exit(run_python):
    run_python(
        PRELUDE
        + """
import itertools

def child(nth):
    def terminate_after_nth_c_call(frame, event, arg):
        if event == "c_return" and next(calls) == nth:
            signal.raise_signal(signal.SIGTERM)

    init()
    work(1)
    calls, protocol.PATIENCE = itertools.count(1), 1000  # if it hangs, the parent kills it
    sys.setprofile(terminate_after_nth_c_call)
    worker.leave(lifecycle.Deadline(None))
    os._exit(0)

init = worker_initializer()
for nth in itertools.count(1):
    process = multiprocessing.get_context("fork").Process(target=child, args=(nth,))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGTERM) and count("work") == nth, nth
    if process.exitcode == 0:
        break
assert nth > 10
"""
    )


@posix_only
def test_a_workers_own_sigterm_handler_decides_as_it_would_alone(run_python):
    done = run_python(
        PRELUDE
        + """
def install():
    def handler(number, frame):
        print("handled")
        if callable(replaced):
            replaced(number, frame)

    replaced = signal.signal(signal.SIGTERM, handler)

def install_if_free():
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        install()

def child(*steps):
    for step in steps:
        step()
    signal.raise_signal(signal.SIGTERM)
    work(1)

for steps in [(worker_initializer(), install), (worker_initializer(install_if_free),)]:
    process = multiprocessing.get_context("fork").Process(target=child, args=steps)
    process.start()
    process.join()
    print(process.exitcode, count("work"), flush=True)
"""
    )
    assert done.stdout.splitlines() == ["handled", "0 1", "handled", "0 2"]


@posix_only
def test_dataloader_workers_deliver_each_sample_once(run_python):
    pytest.importorskip("torch")
    done = run_python(
        PRELUDE
        + """
from torch.utils.data import DataLoader

class Numbers:
    def __len__(self):
        return 20

    def __getitem__(self, n):
        work(n)
        return n

def seed(number):
    mon.record("seeded", number)

if __name__ == "__main__":
    init = worker_initializer(seed)
    for method, workers, stay in [("fork", 2, False), ("fork", 2, True), ("spawn", 1, True)]:
        loader = DataLoader(
            Numbers(), 4, num_workers=workers, worker_init_fn=init,
            multiprocessing_context=method, persistent_workers=stay,
        )
        for epoch in range(2):
            list(loader)
            assert not stay or init.flush(None)
            print(count("work"))
    print(count("seeded"))
"""
    )
    assert done.stdout.split() == ["20", "40", "60", "80", "100", "120", "7"]
    assert "Error" not in done.stderr


@posix_only
def test_workers_gauges_blocks_and_stalls_reach_a_parent_with_a_fixed_few_threads(run_python):
    run_python(
        PRELUDE
        + """
import queue, tempfile, threading

tempfile.tempdir = os.environ["TMPDIR"] = os.path.abspath("long" * 50)
os.mkdir(tempfile.tempdir)
fork, stalls = multiprocessing.get_context("fork"), queue.SimpleQueue()
parent, (strays, stray) = os.getpid(), os.pipe()

def note(event):
    stalls.put(event) if os.getpid() == parent else os.write(stray, b"twice")

def child():
    init()
    mon.gauge("depth").set(2)
    mon.counter("tokens").inc(5)
    with mon.timer("work"):
        signal.pause()

def our_threads():
    return [thread.name for thread in list(mon._runtime.threads._running.values())]

def levels():
    assert init.flush(None)
    found = {each.name: each for each in mon.collect()}
    return found["work"].in_flight, found["depth"].value, found["tokens"].value

mon.register_event_handler(note, match="asyncmon.stall")
init = worker_initializer()
with mon.watchdog(stall_after=0.05):
    workers = [fork.Process(target=child, daemon=True) for _ in range(8)]
    for each in workers:
        each.start()
    reports = [stalls.get().data for _ in workers]
assert {each["pid"] for each in reports} == {each.pid for each in workers}
assert len({each["id"] for each in reports}) == 8
assert all("in child" in each["stack"] for each in reports)
assert levels() == (8, 16, 40)
assert our_threads().count("asyncmon-workers") == 1

os.kill(workers[0].pid, signal.SIGSTOP)
workers[1].kill()
workers[2].terminate()
workers[1].join(), workers[2].join()
assert not init.flush(0.05), "a frozen worker does not answer"
workers[0].kill()
assert levels() == (5, 10, 40), "only live workers have levels"
os.write(stray, b".")
assert os.read(strays, 100) == b".", "a worker's copy of a handler does not log the stall too"
"""
    )


@posix_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_workers_own_watchdog_and_handlers_keep_their_say(run_python, method):
    done = run_python(
        PRELUDE
        + """
from asyncmon.testing import manual_clock

def tell(who):
    def handler(event):
        where = "worker" if multiprocessing.parent_process() else "parent"
        os.write(1, f"{who} {where} {event.data['timer']}\\n".encode())

    mon.register_event_handler(handler, match="asyncmon.stall")

def child(init):
    tell("own")
    init()
    with manual_clock() as clock:
        with mon.watchdog(stall_after=1000), mon.timer("allowed"):
            clock.advance(500)
        with mon.timer("stuck"):
            clock.advance(500)

tell("shared")
if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with mon.watchdog(stall_after=100):
        process = context.Process(target=child, args=(worker_initializer(),))
        process.start(), process.join()
    mon.flush(None)
""",
        method,
    )
    assert sorted(done.stdout.splitlines()) == ["own worker stuck", "shared parent stuck"]


@posix_only
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_worker_that_is_forked_inside_a_loop_does_not_report_it_as_blocked(run_python, backend):
    run_python(
        PRELUDE
        + """
import contextlib, queue, anyio

def child(own):
    init()
    reports = queue.SimpleQueue()
    mon.register_event_handler(reports.put, match=["asyncmon.stall", "asyncmon.loop.blocked"])
    with own, mon.timer("work"):
        assert reports.get().name == "asyncmon.stall"

async def main():
    for own in (contextlib.nullcontext(), mon.watchdog(0.3, 0.01)):
        with mon.watchdog(0.3, 0.01):
            process = multiprocessing.get_context("fork").Process(target=child, args=(own,))
            process.start(), process.join()
        assert process.exitcode == 0

init = worker_initializer()
anyio.run(main, backend=sys.argv[1])
""",
        backend,
    )


def test_a_connection_without_the_secret_is_closed_and_others_are_served(bus):
    address = worker_initializer(bus=bus)._address
    wrong = protocol.Greeting(b"x" * 16, 0, bus._registry.token)
    for said in [with_length(msgspec.msgpack.encode(wrong)), with_length(b"?"), b"\xff" * 2000]:
        with socket.socket(address.family) as stranger:
            stranger.connect(address.name)
            stranger.sendall(said)
            assert stranger.recv(1) == b""


def test_messages_come_out_whole_wherever_the_stream_is_cut():
    messages = [b"", b"a", b"bc" * 20, b""]
    stream = b"".join(map(with_length, messages))
    for size in range(1, len(stream) + 1):
        reader = MessageReader()
        pieces = [stream[start : start + size] for start in range(0, len(stream), size)]
        assert [each for piece in pieces for each in reader.feed(piece)] == messages


def test_in_a_pool_of_threads_only_the_users_initializer_runs(bus, events):
    seen = []
    with ThreadPool(1, worker_initializer(seen.append, bus=bus), ["argument"]) as pool:
        pool.apply(bus.record, ["value", 1])
    bus.get_stat("value").close_window()
    assert bus.flush()  # the clock may have closed it first, in the background
    assert seen == ["argument"]
    assert sum(event.summary.count for event in events) == 1


def test_forgetting_the_parentheses_is_explained():
    with pytest.raises(TypeError, match="with the parentheses"):
        worker_initializer(0)
