"""What `sample_stacks` sees. The shares' accuracy is measured in benchmarks/sampling.py."""

import asyncio
import contextlib
import gc
import hashlib
import importlib.machinery
import json
import signal
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import asyncmon as mon
from _asyncmon_hook.cpu_timer import CpuTimer
from asyncmon import runs
from asyncmon._probes import stacks
from asyncmon._probes.sampling import sampler, tables, traces, way
from asyncmon._probes.sampling.pace import Pace, Ration, Schedule
from asyncmon._probes.sampling.recording import Recording
from asyncmon._probes.sampling.source import source_at
from asyncmon._probes.sampling.timers import Timers
from asyncmon.testing import capture

STACKS = "asyncmon.stacks"
needs_gil = pytest.mark.skipif(not stacks.can_look_often(), reason="it reads other threads' frames")
OFTEN = 0.002
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs the CPU timer")


@contextlib.contextmanager
def sampled(folder, **options):
    """Gives a function that loads the run, once the block is over."""
    with mon.track(folder, sample_interval=OFTEN, resource_interval=None, **options):
        yield lambda: runs.load(folder)


def seconds_in(run, function, state, **where):
    spots = run.hotspots(**where)
    return sum(spot.seconds for spot in spots if (spot.function, spot.state) == (function, state))


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(200))


@on_linux
def test_a_busy_loop_is_seen_in_its_short_turns(tmp_path, anyio_backend):
    def parse():
        return sum(range(20_000))

    async def main():
        end = time.thread_time() + 0.5
        while time.thread_time() < end:
            parse()
            await anyio.sleep(0)

    backend, options = anyio_backend if isinstance(anyio_backend, tuple) else (anyio_backend, {})
    with sampled(tmp_path) as run:
        anyio.run(main, backend=backend, backend_options=options)
    assert (run().bottleneck.code, run().bottleneck.function) == ("computing", "parse")
    assert "approximate" not in run().bottleneck.message


@pytest.mark.parametrize("on_thread", [False, True])
@needs_gil
def test_tasks_are_seen_where_they_await_with_their_timer(tmp_path, anyio_backend, on_thread):
    async def call(slots):
        with mon.timer("call"):
            async with slots:
                await anyio.sleep(0.03)

    async def main():
        slots = anyio.Semaphore(1)
        async with anyio.create_task_group() as group:
            for _ in range(20):
                group.start_soon(call, slots)

    backend, options = anyio_backend if isinstance(anyio_backend, tuple) else (anyio_backend, {})

    def program():
        anyio.run(main, backend=backend, backend_options=options)

    with sampled(tmp_path) as run:
        if on_thread:
            thread = threading.Thread(target=program)
            thread.start()
            thread.join()
        else:
            program()
    largest = run().hotspots(timer="call")[0]
    line = call.__code__.co_firstlineno + 2
    assert (largest.file, largest.line, largest.state) == (__file__, line, "awaiting")
    assert (run().bottleneck.code, run().bottleneck.line) == ("queueing", line)


@pytest.mark.parametrize("nest_timers", [True, False])
@needs_gil
def test_threads_that_run_and_wait_are_told_apart_each_with_its_timer(tmp_path, nest_timers):
    def stretch():
        with mon.timer("outer"):
            mon.timer("ended").start().stop()
            hashlib.pbkdf2_hmac("sha256", b"word", b"salt", 1_500_000)

    def rest():
        with mon.timer("outer"), mon.timer("inner"):
            time.sleep(0.4)

    with sampled(tmp_path, nest_timers=nest_timers) as run:
        thread = threading.Thread(target=stretch)
        thread.start()
        rest()
        thread.join()
    assert seconds_in(run(), "rest", "waiting", timer="inner") > 0.2
    assert seconds_in(run(), "rest", "running") < 0.1
    assert seconds_in(run(), "stretch", "running", timer="outer") > 0.05
    assert run().hotspots(timer="inner")[0].callee == "time.sleep"
    assert run().hotspots(timer="ended") == run().hotspots(rank=3) == []


@on_linux
@needs_gil
def test_an_operator_that_lets_go_of_the_gil_is_named_and_not_the_line_after_it(tmp_path):
    def multiply(matrix):
        return matrix @ matrix

    matrix = np.ones((300, 300), dtype=np.int64)  # which no library spreads over threads
    with sampled(tmp_path) as run:
        for _ in range(30):
            multiply(matrix)
    assert run().hotspots()[0].function == "multiply"


@needs_gil
def test_the_few_tasks_inside_a_pipeline_are_found_among_thousands(tmp_path):
    async def handle(entrance, model):
        async with entrance:  # noqa: SIM117 (each needs a line of its own)
            async with model:
                await asyncio.sleep(0.01)

    async def main():
        limits = asyncio.Semaphore(20), asyncio.Semaphore(2)
        tasks = [asyncio.create_task(handle(*limits)) for _ in range(3000)]
        await asyncio.sleep(0)
        gc.collect()  # in a large test process, one that came later could take most of the time
        with sampled(tmp_path):
            await asyncio.wait(tasks, timeout=1.5)

    asyncio.run(main())
    run = runs.load(tmp_path)
    first = handle.__code__.co_firstlineno
    assert (run.hotspots()[0].line, run.bottleneck.line) == (first + 1, first + 2)


async def with_wait_for(call):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(call(), 0.02)


async def with_timeout(call):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.02):
            await call()


async def with_cancel(call):
    task = asyncio.create_task(asyncio.wait_for(call(), 60))
    await asyncio.sleep(0.02)
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize(
    ("end", "count"), [(with_wait_for, 1), (with_timeout, 1), (with_cancel, 0)]
)
def test_blocks_that_time_out_are_a_finding_and_other_cancellations_none(tmp_path, end, count):
    @mon.timer("llm")
    async def call():
        await asyncio.sleep(60)

    async def main():
        await asyncio.gather(*(end(call) for _ in range(10)))

    with sampled(tmp_path) as run:
        asyncio.run(main())
    found = [finding for finding in run().findings if finding.code == "timeouts"]
    assert [(one.stat, one.function) for one in found] == [("llm", "call")] * count
    assert all("10 of 10 blocks" in one.message for one in found)


@needs_gil
def test_only_a_handler_that_names_them_gets_stacks_and_they_hold_no_value(bus):
    def wait(password):
        time.sleep(0.1 + 0 * len("literal" + password))

    with capture(bus=bus) as everything, capture(STACKS, bus=bus) as named:  # noqa: SIM117
        with mon.sample_stacks(OFTEN, bus=bus):
            wait("hunter2")
    assert not everything
    text = json.dumps([event.data for event in named])
    assert "time.sleep" in text
    assert "hunter2" not in text
    assert "literal" not in text


def test_blocks_that_overlap_count_once_and_leave_nothing_behind(bus):
    before = signal.set_wakeup_fd, asyncio.Timeout._on_timeout, sys.modules["_signal"].signal
    began = time.perf_counter()
    with capture(STACKS, bus=bus) as events, mon.sample_stacks(0.005, bus=bus):
        time.sleep(0.1)
        with mon.sample_stacks(OFTEN, bus=bus):
            time.sleep(0.1)
    assert 0.1 < sum(event.data["seconds"] for event in events) <= time.perf_counter() - began
    assert (
        signal.set_wakeup_fd,
        asyncio.Timeout._on_timeout,
        sys.modules["_signal"].signal,
    ) == before
    assert sampler._recording is None


def test_no_object_of_the_programs_waits_for_the_collector_because_of_a_look(bus):
    class Tensor:
        pass

    def step():
        tensor = Tensor()
        time.sleep(0.01)
        return weakref.ref(tensor)

    gc.disable()
    try:
        with mon.sample_stacks(OFTEN, bus=bus):
            references = [step() for _ in range(20)]
        assert [reference() for reference in references] == [None] * 20
    finally:
        gc.enable()


@pytest.mark.parametrize("is_own", [True, False])
def test_reading_a_threads_frames_keeps_none_alive(is_own):
    class Tensor:
        pass

    def read(tensor):
        thread = threading.current_thread() if is_own else other
        assert stacks.thread_frames(thread.ident)
        return weakref.ref(tensor)

    done = threading.Event()
    other = threading.Thread(target=done.wait)
    other.start()
    gc.disable()
    try:
        reference = read(Tensor())
        assert reference() is None
    finally:
        gc.enable()
        done.set()
        other.join()


@needs_gil
def test_deep_recursion_and_generated_code_hit_their_caps(bus, monkeypatch):
    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0.1)

    whole = 2 + len(sys._current_frames())  # each idle thread of the test process takes one
    monkeypatch.setattr(tables, "MOST_WHOLE", whole)
    monkeypatch.setattr(tables, "MOST_SHORT", 2)
    with capture(STACKS, bus=bus) as events, mon.sample_stacks(OFTEN, bus=bus):
        descend(600)
        for number in range(40):
            exec(compile("time.sleep(0.005)", f"generated{number}.py", "exec"))
    logged = [sample[3] for event in events for sample in event.data["samples"]]
    assert max(map(len, logged)) == traces.MOST_FRAMES
    for event in events:
        samples = event.data["samples"]
        assert sum(bool(sample[3]) for sample in samples) <= whole + 2
        own = sum(sample[2] for sample in samples if sample[1] == "main thread")
        assert own == pytest.approx(event.data["seconds"], abs=0.05)


@needs_gil
def test_without_the_cpu_timer_the_report_says_that_its_line_is_approximate(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError

    monkeypatch.setattr(CpuTimer, "__init__", refuse)

    async def main():
        for _ in range(1500):
            compute(0.0004)
            await asyncio.sleep(0)

    with sampled(tmp_path) as run:
        asyncio.run(main())
    assert "approximate" in run().bottleneck.message


@pytest.mark.parametrize("off", [None, 0])
def test_sampling_can_be_turned_off_and_the_report_says_so(tmp_path, off):
    with mon.track(tmp_path, sample_interval=off):
        time.sleep(0.25)
    run = runs.load(tmp_path)
    assert (run.bottleneck, run.hotspots()) == (None, [])
    assert "was not sampled" in str(run)


def test_a_bad_interval_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"sample_interval.*-1"):
        mon.track(tmp_path, sample_interval=-1)
    with pytest.raises(ValueError, match="interval"):
        mon.sample_stacks(0)


def test_a_late_sample_stands_for_the_time_that_it_was_held_up():
    schedule = Schedule(Pace(20_000_000, 0), 0)
    taken = sum(schedule.take(now) for now in range(0, 10**11, 70_000_000))
    assert taken == pytest.approx(10**11, rel=0.02)


def gaps_with(cost_ns, seconds):
    pace = Pace(20_000_000, 0)
    for now in range(250_000_000, seconds * 10**9 + 1, 250_000_000):
        pace.spent_ns = cost_ns * 250_000_000 // pace.gap_ns
        pace.review(now)
    return pace.gap_ns


def test_a_young_recording_keeps_its_gaps_short_unless_samples_are_very_costly():
    assert gaps_with(cost_ns=300_000, seconds=6) == 20_000_000
    assert gaps_with(cost_ns=300_000, seconds=12) == 40_000_000
    assert 300_000 / gaps_with(cost_ns=300_000, seconds=60) == pytest.approx(0.0025, rel=0.01)
    assert 10**7 / gaps_with(cost_ns=10**7, seconds=14) == pytest.approx(0.02, rel=0.01)


def test_once_a_look_is_starved_the_main_thread_makes_way_for_the_next_ones(
    monkeypatch, fake_real_time
):
    made = []
    monkeypatch.setattr(way, "make_way", lambda: made.append(main.is_being_made))
    fake_real_time(way.__name__, lambda: 10**9)
    main = way.Way()

    def signal_comes(late_ms):
        main.look_due_ns = 10**9 - late_ms * 10**6
        main.make_if_wanted()
        return main.wanted_in_ns()

    assert (signal_comes(-30), signal_comes(6), made) == (None, None, [])
    assert (signal_comes(20), made) == (None, [True])
    assert (signal_comes(-30), signal_comes(1), made) == (30 * 10**6, None, [True, True])


def test_one_costly_sample_hardly_thins_out_the_rest():
    pace = Pace(20_000_000, 0)
    pace.spent_ns = 10**9
    pace.review(3 * 10**8)
    assert pace.gap_ns == 30_000_000
    ration = Ration(pace, 0)
    ration.charge(10**9, 0)
    assert ration.due_ns < 10**8


@pytest.mark.parametrize("has_sample", [False, True])
def test_a_brief_last_window_is_logged_if_it_holds_a_long_calls_sample(has_sample):
    hour_ns = 3600 * 10**9
    recording = Recording(hour_ns, Timers(), threading.RLock(), lambda: None)
    recording._has_looked = True
    main = recording._threads.main
    main.account.moved(ran=hour_ns, passed=hour_ns)
    if has_sample:
        main.account.exact[main._spot_at(sys._getframe(), 0)] = 1
    assert (recording.close_window() is not None) == has_sample


@pytest.mark.parametrize("closes_first", [False, True])
def test_a_suspension_is_left_out_only_of_the_window_that_it_lay_in(closes_first, monkeypatch):
    second = 10**9
    now = 0
    clock = SimpleNamespace(real_ns=lambda: now)
    monkeypatch.setattr("asyncmon._probes.sampling.recording.clock", clock)
    recording = Recording(second // 100, Timers(), threading.RLock(), lambda: None)
    recording._schedule.due_ns = 0
    now = 60 * second
    if closes_first:  # the program's thread does, while the sampler's waits for the lock
        recording.close_window()
    now += 2 * second
    recording._leave_out(60 * second)
    now += second
    assert recording.close_window().seconds == 3
    assert recording._schedule.take(now) == pytest.approx(3 * second, rel=0.05)


def test_a_line_is_known_by_its_call_and_the_blocks_around_it():
    def here(*args):
        frame = sys._getframe(1)
        return source_at(frame.f_code, frame.f_lasti, frame.f_lineno)

    lock = threading.Lock()
    with lock:
        while True:
            seen = here(
                len("é"),
                (1, 2),
            )
            break
    assert (seen.call, seen.within) == ("here", ("while", "with lock"))
    assert here("secret_word(").call == ""
    with lock:
        query = """
with secret_word as (
        """
        assert here(query).within == ("with lock",)


@on_linux
@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_loop_that_does_not_turn_still_gets_its_own_signal(run_python, loop):
    pytest.importorskip(loop)
    done = run_python(f"""
        import asyncio, signal, time, {loop}
        import asyncmon

        async def main():
            got = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, got.set)
            end = time.thread_time() + 1.5
            while time.thread_time() < end:
                sum(range(5000))
                time.sleep(0)
            signal.raise_signal(signal.SIGUSR1)
            await asyncio.wait_for(got.wait(), 20)

        with asyncmon.sample_stacks(0.001):
            {loop}.run(main())
    """)
    assert done.stderr == ""


def test_the_compiler_sees_no_frame_of_ours_and_results_are_identical(run_python):
    pytest.importorskip("torch")
    done = run_python("""
        import contextlib
        import asyncmon

        def work(block):
            with block:
                import torch
                import torch._dynamo

                @torch.compile(backend="eager", fullgraph=True)
                def step(x):
                    return (x @ x).tanh()

                torch._dynamo.reset()
                torch._dynamo.utils.counters.clear()
                torch.manual_seed(0)
                x = torch.randn(200, 200)
                for _ in range(1000):
                    x = step(x)
                return x.tolist(), dict(torch._dynamo.utils.counters["frames"])

        assert work(asyncmon.sample_stacks(0.001)) == work(contextlib.nullcontext())
    """)
    assert done.stderr == ""


@needs_gil
def test_a_task_is_seen_at_a_bare_yield(tmp_path):
    class Turns:
        def __await__(self):
            end = time.monotonic() + 0.3
            while time.monotonic() < end:
                yield

    async def main():
        asyncio.get_running_loop().call_soon(time.sleep, 0.3)
        await Turns()

    with sampled(tmp_path) as run:
        asyncio.run(main())
    assert seconds_in(run(), "__await__", "awaiting") > 0.1


@needs_gil
def test_the_wait_is_followed_through_wait_for(tmp_path):
    async def query():
        await asyncio.sleep(0.5)

    with sampled(tmp_path) as run:
        asyncio.run(asyncio.wait_for(query(), 60))
    assert run().bottleneck.function == "query"


@on_linux
def test_without_the_gil_only_the_main_threads_computing_has_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "can_look_often", lambda: False)
    with sampled(tmp_path) as run:
        compute(0.2)
        time.sleep(1)
    assert run().hotspots()[0].function == "compute"
    assert "at a place that was not seen" in run().bottleneck.message


@on_linux
def test_without_the_gil_a_second_loop_is_sampled_like_the_first(tmp_path, monkeypatch):
    async def work(seconds):
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
        for _ in range(int(seconds * 1000)):
            compute(0.001)
            await asyncio.sleep(0)

    monkeypatch.setattr(stacks, "can_look_often", lambda: False)
    with sampled(tmp_path) as run:
        asyncio.run(work(0.1))
        with mon.timer("second"):
            asyncio.run(work(1.5))
    assert seconds_in(run(), "compute", "running", timer="second") > 1.2


@on_linux
def test_the_timer_runs_on_after_a_loop_with_no_help_from_a_look(tmp_path, monkeypatch):
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)

    monkeypatch.setattr(Recording, "start_looking", lambda self: None)
    with sampled(tmp_path) as run:
        asyncio.run(main())
        compute(0.5)
    assert seconds_in(run(), "compute", "running") > 0.3


@on_linux
@pytest.mark.parametrize(
    "call", [lambda: signal.pthread_sigmask(signal.SIG_BLOCK, []), lambda: signal.set_wakeup_fd(-1)]
)
def test_the_timer_runs_on_after_a_call_about_signals(tmp_path, monkeypatch, call):
    monkeypatch.setattr(Recording, "start_looking", lambda self: None)
    with sampled(tmp_path) as run:
        call()
        compute(0.5)
    assert seconds_in(run(), "compute", "running") > 0.3


@on_linux
@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_no_signal_of_ours_meets_the_descriptor_that_a_loop_has_just_closed(run_python, library):
    done = run_python(f"""
        import asyncio, signal, socket, time, asyncmon
        def close(self, close=socket.socket.close):
            close(self)
            ends = time.thread_time() + 0.1
            while time.thread_time() < ends:
                pass
        async def main():
            if {library == "asyncio"}:
                asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
            socket.socket.close = close
        with asyncmon.sample_stacks():
            import {library}
            {"asyncio.run(main())" if library == "asyncio" else "trio.run(main)"}
    """)
    assert done.stderr == ""


@on_linux
def test_a_loop_that_closes_amid_the_closing_of_another_brings_no_signal(run_python):
    done = run_python("""
        import asyncio, signal, time, asyncmon
        class Client:
            def __del__(self):
                inner.close()
                ends = time.thread_time() + 0.3
                while time.thread_time() < ends:
                    pass
        with asyncmon.sample_stacks():
            inner, outer = asyncio.new_event_loop(), asyncio.new_event_loop()
            outer.add_signal_handler(signal.SIGUSR1, print)
            outer.call_later(1000, print, Client())
            outer.close()
            assert inner.is_closed()
    """)
    assert (done.returncode, done.stderr) == (0, "")


@on_linux
def test_a_loop_closes_under_a_mock_of_the_clock(tmp_path, monkeypatch):
    loop = asyncio.new_event_loop()
    with sampled(tmp_path), monkeypatch.context() as patch:
        loop.add_signal_handler(signal.SIGUSR1, print)
        patch.setattr(time, "thread_time_ns", object)
        loop.close()
    assert loop.is_closed()


@on_linux
def test_work_in_importlib_is_no_import_unless_it_imports(tmp_path):
    loader = importlib.machinery.SourceFileLoader("module", "module.py")
    with sampled(tmp_path) as run:
        end = time.thread_time() + 0.4
        while time.thread_time() < end:
            loader.source_to_code("a = b + c\n" * 1000, "module.py")
    assert run().hotspots()[0].callee == "SourceLoader.source_to_code"
