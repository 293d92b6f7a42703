import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import anyio
import pytest

from asyncmon.bench._callers.processes import ProcessCaller
from asyncmon.bench._callers.usage import Footprint
from asyncmon.bench._callers.worker import Done

FOREVER = 10**12
posix = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")


@pytest.fixture(autouse=True)
def children_without_torch(monkeypatch):
    """Other tests have imported torch here, which would cost each child seconds."""
    monkeypatch.setattr("asyncmon.bench._callers.processes.torch_loaded", lambda: False)
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def test_processes_share_the_iterations_and_report_like_threads(bench_of, bus, logged):
    calls = []
    bus.register_event_handler(calls.append, match="bench.call")
    stats = bench_of(int).benchmark(2, 5, 9001, callers="process", interval=0.001)
    assert stats.latency.count == len(calls) == 9001
    assert sum(data["calls"] for data in logged("bench.caller.finish")) == 9001
    assert sum(data["count"] for data in logged("bench.latency")) == 9001


def test_processes_take_a_rate_a_duration_a_limit_and_counted_errors(bench_of):
    load = {"rate": 400, "duration": 0.25, "latency_limit": 1e6, "on_error": "count", "seed": 3}
    load["max_queue_time"] = 1000
    bench = bench_of(int, "1", "one")
    apart, here = bench.benchmark(2, callers="process", **load), bench.benchmark(**load)
    assert (apart.num_iters, apart.num_errors) == (here.num_iters, here.num_errors)
    assert apart.num_errors > 0
    assert apart.queue_time.min >= 0
    assert apart.goodput == apart.iters_per_second
    assert "invalid literal" in apart.warnings["errors"]


def test_overload_ends_a_run_of_processes(bench_of):
    options = {"callers": "process", "rate": 1e6, "max_queue_time": 0.02}
    assert bench_of(time.sleep, 0.001).benchmark(1, 0, FOREVER, **options).overloaded


def test_a_process_that_gives_up_ends_the_run_for_all(bench_of, monkeypatch):
    receive = ProcessCaller._receive

    def first_gives_up(caller):
        if caller._grace and threading.current_thread().name == "asyncmon caller 0":
            caller._send(None)
            return Done(gave_up=True, usage=Footprint(0, 0.0, 0.0), trace=None)
        return receive(caller)

    monkeypatch.setattr(ProcessCaller, "_receive", first_gives_up)
    options = {"callers": "process", "rate": 10, "max_queue_time": 1000}
    assert bench_of(int).benchmark(2, 0, FOREVER, **options).overloaded


def test_a_models_exception_comes_back_with_its_traceback(bench_of, logged):
    with pytest.raises(ValueError, match="invalid literal") as raised:
        bench_of(int, "one").benchmark(2, 0, FOREVER, callers="process")
    assert "Traceback" in raised.value.__notes__[0]
    assert logged("bench.finish")[0]["status"] == "failed"


def test_an_exception_that_cannot_be_pickled_comes_back_as_text(bench_of):
    with pytest.raises(RuntimeError, match="KeyError: <function"):
        bench_of(exec, "raise KeyError(lambda: 0)").benchmark(callers="process")


@pytest.mark.parametrize(
    ("model", "value", "words"),
    [
        (os._exit, 7, "exit code 7"),
        pytest.param(signal.raise_signal, 9, r"signal 9 \(Killed", marks=posix),
    ],
)
def test_a_worker_that_dies_is_reported(bench_of, model, value, words):
    with pytest.raises(RuntimeError, match=rf"caller \d \(pid \d+\) died with {words}"):
        bench_of(model, value).benchmark(2, 0, callers="process")


@pytest.mark.parametrize(
    ("model", "value", "what"),
    [(lambda x: x, 1, "the model"), (id, threading.Lock(), "the inputs")],
)
def test_what_cannot_be_sent_is_named(bench_of, model, value, what):
    with pytest.raises(TypeError, match=f"cannot send {what} to a process"):
        bench_of(model, value).benchmark(2, callers="process")


def test_what_a_process_cannot_load_is_explained(bench_of):
    class OnlyHere:
        def __reduce__(self):
            return __import__, ("a_module_of_the_parent",)

    with pytest.raises(TypeError, match=r"cannot load.*a_module_of_the_parent"):
        bench_of(id, OnlyHere()).benchmark(callers="process")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("anyio_backend", "moment", "call_seconds"),
    [
        ("asyncio", "bench.caller.start", 0.001),
        ("trio", "bench.latency", 0.001),
        ("asyncio", "bench.latency", 1000),
    ],
)
async def test_cancellation_ends_the_processes_even_if_they_are_stuck(
    bench_of, bus, logged, monkeypatch, moment, call_seconds
):
    monkeypatch.setattr("asyncmon.bench._callers.processes._GRACE", 0.2)
    run = bench_of(time.sleep, call_seconds).abenchmark
    async with bus.subscribe(moment) as moments, anyio.create_task_group() as group:
        group.start_soon(functools.partial(run, 2, 0, FOREVER, callers="process", interval=0.02))
        await moments.receive()
        group.cancel_scope.cancel()
    assert logged("bench.finish")[0]["status"] == "cancelled"


@posix
@pytest.mark.parametrize("interrupt", ["kill the parent", "ctrl-c"])
def test_no_worker_outlives_its_parent(tmp_path, interrupt):
    (tmp_path / "script.py").write_text(
        "import signal, time\n"
        "from asyncmon.bench import ThroughputBenchmark\n"
        "def model():\n"
        "    print(flush=True)\n"
        "    time.sleep(0.05)\n"
        "if __name__ == '__main__':\n"
        "    signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "    bench = ThroughputBenchmark(model)\n"
        "    bench.add_input()\n"
        "    bench.benchmark(2, 0, 10**12, callers='process')\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command, own_group = [sys.executable, "script.py"], {"start_new_session": True}
    with subprocess.Popen(command, cwd=tmp_path, **own_group, **pipes) as parent:
        try:
            parent.stdout.readline()
            os.killpg(parent.pid, signal.SIGINT) if "ctrl-c" in interrupt else parent.kill()
            _, errors = parent.communicate(timeout=60)  # The pipes close with the last worker.
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
            raise
    assert errors.count("\nKeyboardInterrupt") == (interrupt != "kill the parent")


@posix
def test_a_worker_is_deaf_to_ctrl_c_while_it_imports(run_python):
    done = run_python("""
        import signal
        from asyncmon.bench import ThroughputBenchmark

        signal.signal(signal.SIGINT, signal.default_int_handler)
        if __name__ == "__main__":
            bench = ThroughputBenchmark(int)
            bench.add_input()
            print(bench.benchmark(callers="process").num_iters)
        else:
            signal.raise_signal(signal.SIGINT)
    """)
    assert (done.stdout, done.stderr) == ("100\n", "")


def test_a_script_without_a_main_guard_is_told_to_add_one(run_python):
    source = """
        from asyncmon.bench import ThroughputBenchmark
        bench = ThroughputBenchmark(int)
        bench.add_input()
        bench.benchmark(callers="process")
    """
    assert "under `if __name__" in run_python(source, check=False).stderr.splitlines()[-1]


def test_torch_models_and_state_reach_processes_and_their_traces_are_joined(run_python):
    pytest.importorskip("torch")
    done = run_python("""
        import json, os, torch
        from asyncmon.bench import ThroughputBenchmark

        has_precisions = hasattr(torch.backends, "fp32_precision")

        def model(x, scripted, function, exported):
            assert torch.is_inference_mode_enabled() and torch.get_num_threads() == 3
            assert torch.get_autocast_dtype("cpu") == torch.float16
            assert (torch.empty(1).device.type, torch.empty(1).dtype) == ("meta", torch.float64)
            assert torch.backends.cuda.math_sdp_enabled() and not torch.backends.mkldnn.enabled
            assert not torch.backends.cuda.flash_sdp_enabled()
            assert getattr(torch.backends, "fp32_precision", "tf32") == "tf32"
            assert not has_precisions or torch.backends.mkldnn.matmul.fp32_precision == "bf16"
            assert isinstance(exported, torch.export.ExportedProgram)
            assert scripted(x).item() == 0 and function(x).item() == 1

        if __name__ == "__main__":
            x, relu = -torch.ones(1), torch.nn.ReLU()
            bench = ThroughputBenchmark(model)
            models = torch.jit.script(relu), torch.jit.trace(lambda x: -x, x)
            bench.add_input(x, *models, torch.export.export(relu, (x,)))
            torch.set_default_dtype(torch.float64)
            torch.backends.mkldnn.enabled = False
            if has_precisions:
                torch.backends.fp32_precision = "tf32"
                torch.backends.mkldnn.matmul.fp32_precision = "bf16"
            with (
                torch.inference_mode(),
                torch.autocast("cpu", torch.float16),
                torch.device("meta"),
                torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            ):
                bench.benchmark(2, 3, 20, "trace.json", callers="process", intra_op_threads=3)
            events = json.load(open("trace.json"))["traceEvents"]
            names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
            calls = [e for e in events if e["name"] == "bench.call"]
            assert all(names[e["tid"]].startswith("asyncmon caller") for e in calls)
            print(len(calls), os.getpid() in {e["pid"] for e in calls})
    """)
    assert done.stdout == "20 False\n"


def test_processes_read_streams_check_results_and_report_their_usage(bench_of):
    bench = bench_of(iter, ["ab", "c"], [], check=bool, tokens=len)
    stats = bench.benchmark(2, 0, 10, callers="process", order="sequential", on_error="count")
    assert (stats.num_tokens, stats.itl.count) == (15, 5)
    assert stats.errors_by_kind == {"CheckFailed": 5}
    assert stats.peak_memory > 2 * 10**7
