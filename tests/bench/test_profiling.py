import asyncio
import collections
import copy
import gzip
import json
import threading

import anyio
import pytest

from asyncmon.bench import profile, start_threads
from asyncmon.bench._engine import run

torch = pytest.importorskip("torch")
schedule = torch.profiler.schedule

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler (clears events|won't be using warmup)")

X = torch.ones(2)


def add():
    return torch.add(X, X)


def spans(path, name):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["name"] == name]


def assert_a_profiler_can_run():
    with profile() as profiler:
        add()
    assert [event.name for event in profiler.events()] == ["aten::add"]


class Steering:
    def __init__(self, profiler, train=lambda iteration, thread_id: add()):
        self.profiler, self.emulate_training = profiler, train

    def on_iteration_start(self, iteration):
        self.profiler.step() if iteration else self.profiler.start()


@pytest.mark.parametrize(("attach", "adds"), [(True, 40), (False, 2)])
def test_a_lockstep_trace_is_exact_fifty_times_in_a_row(tmp_path, attach, adds):
    path = tmp_path / "trace.json"
    for _ in range(50):
        profiler = profile(
            schedule=schedule(wait=1, warmup=1, active=2, repeat=1),
            on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
            record_shapes=True,
        )
        start_threads(Steering(profiler), 20, 4, attach)
        threads = collections.Counter(span["tid"] for span in spans(path, "aten::add"))
        assert list(threads.values()) == [2] * (adds // 2)
        path.unlink()


def test_a_benchmarks_trace_holds_only_the_measured_calls_fifty_times_in_a_row(bench_of, tmp_path):
    path = tmp_path / "trace.json"
    for _ in range(50):
        stats = bench_of(add).benchmark(4, 3, 37, path)
        adds = spans(path, "aten::add")
        assert len(adds) == len(spans(path, "bench.call")) == 37
        assert adds[0]["args"]["Input Dims"][0] == [2]
        path.unlink()
    assert stats.profiled
    assert "profiled" in str(stats)
    assert not bench_of(add).benchmark().profiled


def test_each_caller_has_a_named_thread_and_a_marker_around_each_call(bench_of, tmp_path):
    path, together = tmp_path / "trace.json", threading.Barrier(3, timeout=60)
    bench_of(lambda: (together.wait(), add())).benchmark(3, 0, 3, str(path))
    names = {span["tid"]: span["args"]["name"] for span in spans(path, "thread_name")}
    markers = {span["tid"]: span for span in spans(path, "bench.call")}
    assert sorted(names[tid] for tid in markers) == [f"asyncmon caller {i}" for i in range(3)]
    for span in spans(path, "aten::add"):
        marker = markers[span["tid"]]
        assert marker["ts"] <= span["ts"] <= marker["ts"] + marker["dur"]


@pytest.mark.anyio
async def test_task_callers_can_be_profiled_into_a_compressed_trace(bench_of, tmp_path):
    async def model():
        await anyio.sleep(0)
        add()

    await bench_of(model).abenchmark(3, 2, 10, tmp_path / "trace.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    names = collections.Counter(event["name"] for event in events)
    assert names["aten::add"] == names["bench.call"] == 10


@pytest.mark.parametrize("name", ["missing/trace.json", "."])
def test_an_unwritable_path_fails_before_the_run(bench_of, tmp_path, events, name):
    with pytest.raises(OSError, match="cannot write profiler_output_path"):
        bench_of(add).benchmark(profiler_output_path=tmp_path / name)
    assert not events


def test_a_failed_run_stops_the_profiler_and_spares_an_older_trace(bench_of, as_model, tmp_path):
    (tmp_path / "old.json").write_text("precious")
    for name in ("old.json", "new.json"):
        with pytest.raises(ZeroDivisionError):
            bench_of(as_model(lambda: 1 / 0)).benchmark(4, 0, 10, tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "precious"}
    assert_a_profiler_can_run()


@pytest.mark.asyncio
async def test_a_cancellation_waits_for_a_trace_that_is_being_written(
    bench_of, tmp_path, monkeypatch
):
    writing, write = threading.Barrier(2, timeout=60), run.write_trace
    monkeypatch.setattr(
        run, "write_trace", lambda *args: (writing.wait(), writing.wait(), write(*args))
    )
    task = asyncio.create_task(bench_of(add).abenchmark(1, 1, 5, tmp_path / "trace.json"))
    await asyncio.to_thread(writing.wait)
    task.cancel()
    done, _ = await asyncio.wait([task], timeout=0.05)
    await asyncio.to_thread(writing.wait)
    assert not done
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(spans(tmp_path / "trace.json", "aten::add")) == 5


@pytest.mark.parametrize("make", [profile, torch.profiler.profile])
@pytest.mark.parametrize("warmup", [0, 1])
def test_an_active_profiler_is_an_error_and_survives(bench_of, tmp_path, make, warmup):
    with make(schedule=schedule(wait=0, warmup=warmup, active=2)) as first:
        with pytest.raises(RuntimeError, match="already active"):
            bench_of(add).benchmark(profiler_output_path=tmp_path / "trace.json")
        with pytest.raises(RuntimeError, match="already active"):
            start_threads(Steering(profile()), 2, 2)
        first.step()
        add()
    assert [event.name for event in first.events()].count("aten::add") == 1


def test_a_waiting_profiler_does_not_wake_up_inside_another():
    with profile(schedule=schedule(wait=1, warmup=1, active=1)) as waiting:  # noqa: SIM117
        with torch.profiler.profile(), pytest.raises(RuntimeError, match="already active"):
            waiting.step()
    assert_a_profiler_can_run()


def test_a_profiled_run_cannot_overlap_another(bench_of, tmp_path):
    inner = bench_of(add)
    with pytest.raises(RuntimeError, match=r"profiler_output_path.*overlap"):
        bench_of(lambda: inner.benchmark(1, 1, 1, tmp_path / "trace.json")).benchmark()


def test_memory_profiling_is_refused_at_the_call():
    with pytest.raises(ValueError, match="profile_memory"):
        profile(profile_memory=True)


@pytest.mark.parametrize("all_threads", [False, True])
def test_a_users_experimental_config_is_kept(all_threads):
    config = torch.profiler._ExperimentalConfig(
        capture_overload_names=True, profile_all_threads=all_threads
    )
    try:
        copy.copy(config)
    except RuntimeError:  # older torch
        if not all_threads:
            with pytest.raises(ValueError, match="profile_all_threads=True"):
                profile(experimental_config=config)
            return
    profiler = profile(experimental_config=config)
    start_threads(Steering(profiler), 3, 1)
    assert [event.overload_name for event in profiler.events()] == ["Tensor"] * 3


@pytest.mark.parametrize(
    ("make", "iteration_of_failure"),
    [(profile, 0), (profile, 1), (profile, 2), (torch.profiler.profile, 2)],
)
def test_a_failure_leaves_no_profiler_running(make, iteration_of_failure):
    profiler = make(schedule=schedule(wait=1, warmup=1, active=5))

    def train(iteration, thread_id):
        for _ in range(200):
            add()
            if (iteration, thread_id) == (iteration_of_failure, 3):
                raise KeyError

    with pytest.raises(KeyError):
        start_threads(Steering(profiler, train), 4, 5)
    assert_a_profiler_can_run()


def test_the_engine_stops_a_profiler_on_thread_0_once_the_others_have_left():
    threads, ready = {}, []
    profiler = profile(on_trace_ready=lambda _: ready.append(threading.get_ident()))
    start_threads(Steering(profiler, lambda _, i: threads.update({i: threading.get_ident()})), 4, 2)
    profiler.stop()
    assert ready == [threads[0]]


def test_an_error_in_on_trace_ready_reaches_the_caller():
    profiler = profile(
        schedule=schedule(wait=0, warmup=1, active=1), on_trace_ready=lambda _: 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        start_threads(Steering(profiler), 2, 5)
    assert_a_profiler_can_run()


def test_a_profiler_started_outside_is_left_running():
    handler = Steering(None)
    handler.on_iteration_start = lambda iteration: None
    with profile() as profiler:
        start_threads(handler, 3, 2)
        add()
    assert [event.name for event in profiler.events()].count("aten::add") == 7


def test_steering_while_other_threads_work_is_refused():
    profiler = profile()
    with pytest.raises(RuntimeError, match="on_iteration_start"):
        start_threads(Steering(profiler, lambda *_: profiler.step()), 2, 1)
    assert_a_profiler_can_run()


def test_lockstep_threads_get_the_torch_state():
    seen = set()
    with torch.no_grad():
        start_threads(Steering(profile(), lambda *_: seen.add(torch.is_grad_enabled())), 3, 1)
    assert seen == {False}
