"""What asyncmon keeps of torch's benchmark: each test runs against both."""

import collections
import inspect
import re
import threading
import time

import pytest

from asyncmon import bench as ours

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


@pytest.fixture(params=["asyncmon", "torch"])
def library(request):
    return request.param


@pytest.fixture
def benchmark_type(library):
    return ours.ThroughputBenchmark if library == "asyncmon" else torch.utils.ThroughputBenchmark


@pytest.fixture
def config_type(library):
    return ours.BenchmarkConfig if library == "asyncmon" else torch._C.BenchmarkConfig


class Spy(torch.nn.Module):
    def __init__(self, look=threading.get_ident):
        super().__init__()
        self.look, self.seen, self.inputs = look, [], []

    def forward(self, x=None, scale=1):
        self.seen.append(self.look())
        self.inputs.append(x)
        return x * scale


class Add(torch.nn.Module):
    def forward(self, x, y: int = 1):
        return x + y


def run(benchmark_type, model, *args, inputs=(1,), **options):
    bench = benchmark_type(model)
    for each in inputs:
        bench.add_input(each)
    return bench.benchmark(*args, **options)


def run_config(bench, config):
    return getattr(bench, "_benchmark", bench).benchmark(config)


def test_benchmark_has_these_arguments_and_defaults(benchmark_type):
    parameters = list(inspect.signature(benchmark_type.benchmark).parameters.values())[1:5]
    assert [(each.name, each.default) for each in parameters] == [
        ("num_calling_threads", 1),
        ("num_warmup_iters", 10),
        ("num_iters", 100),
        ("profiler_output_path", ""),
    ]
    model = Spy()
    assert run(benchmark_type, model).num_iters == 100
    assert len(model.seen) == 110


def test_the_model_may_be_passed_as_module(benchmark_type):
    assert benchmark_type(module=Spy()).run_once(3) == 3


def test_each_thread_warms_up_and_then_they_share_the_iterations(benchmark_type):
    model = Spy()
    stats = run(benchmark_type, model, 4, 5, 33)
    assert stats.num_iters == 33
    assert len(model.seen) == 4 * 5 + 33
    assert list(collections.Counter(model.seen[:20]).values()) == [5] * 4
    assert threading.get_ident() not in model.seen


def test_no_measured_call_begins_before_the_slowest_thread_is_warm(benchmark_type):
    first = threading.Lock()

    def look():
        if first.acquire(blocking=False):
            time.sleep(0.1)
        return threading.get_ident()

    model = Spy(look)
    run(benchmark_type, model, 3, 1, 30)
    assert len(set(model.seen[:3])) == 3


def test_inputs_are_drawn_uniformly_at_random(benchmark_type):
    model = Spy()
    run(benchmark_type, model, 1, 0, 3000, inputs=range(3))
    pairs = collections.Counter(zip(model.inputs[::2], model.inputs[1::2], strict=True))
    assert len(pairs) == 9
    assert all(90 < count < 250 for count in pairs.values())  # Six deviations around 167.


def test_run_once_calls_the_model_with_its_own_arguments(benchmark_type):
    bench = benchmark_type(Spy())
    bench.add_input(100)
    assert bench.run_once(2, scale=4) == 8


def test_keyword_inputs_reach_the_model(benchmark_type):
    model = Spy()
    bench = benchmark_type(model)
    bench.add_input(x=7)
    bench.benchmark(1, 0, 2)
    assert model.inputs == [7, 7]


@pytest.mark.parametrize("grad", [True, False])
def test_callers_get_the_grad_mode(benchmark_type, grad):
    model = Spy(torch.is_grad_enabled)
    with torch.set_grad_enabled(grad):
        run(benchmark_type, model, 2, 1, 4)
    assert set(model.seen) == {grad}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_callers_get_autocast_with_its_dtype(benchmark_type, dtype):
    model = Spy(lambda: (torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
    with torch.autocast("cpu", dtype=dtype):
        run(benchmark_type, model, 2, 1, 4)
    assert set(model.seen) == {dtype}


def test_callers_get_the_dispatch_keys(benchmark_type):
    def keys():
        c = torch._C
        return str(c._dispatch_tls_local_include_set()), str(c._dispatch_tls_local_exclude_set())

    model, usual = Spy(keys), keys()
    with torch._C._AutoDispatchBelowAutograd():
        expected = keys()
        run(benchmark_type, model, 2, 1, 4)
    assert set(model.seen) == {expected} != {usual}


@pytest.mark.parametrize(
    ("args", "kwargs"), [(("text",), {}), ((), {}), ((torch.ones(1),), {"z": 1})]
)
def test_add_input_checks_a_script_modules_schema(benchmark_type, args, kwargs):
    bench = benchmark_type(torch.jit.script(Add()))
    with pytest.raises(RuntimeError, match="forward"):
        bench.add_input(*args, **kwargs)
    bench.add_input(torch.ones(1), y=2)
    assert bench.benchmark(2, 1, 5).num_iters == 5


def test_a_script_modules_forward_is_called_directly(benchmark_type):
    model, hooked = torch.jit.script(Add()), []
    model._forward_pre_hooks[0] = lambda *_: hooked.append(True)
    run(benchmark_type, model, inputs=[torch.ones(1)])
    assert not hooked
    model(torch.ones(1))
    assert hooked


def test_a_config_has_these_defaults_and_can_be_assigned(config_type, benchmark_type):
    config = config_type()
    counts = config.num_calling_threads, config.num_worker_threads, config.num_warmup_iters
    assert (*counts, config.num_iters, config.profiler_output_path) == (1, 1, 1, 100, "")
    config.num_calling_threads, config.num_warmup_iters, config.num_iters = 2, 3, 4
    config.profiler_output_path = ""
    model = Spy()
    bench = benchmark_type(model)
    bench.add_input(1)
    assert run_config(bench, config).num_iters == 4
    assert len(model.seen) == 10


def test_more_than_one_worker_thread_is_a_runtime_error(config_type, benchmark_type):
    config, bench = config_type(), benchmark_type(Spy())
    config.num_worker_threads = 2
    bench.add_input(1)
    with pytest.raises(RuntimeError):
        run_config(bench, config)


def test_the_stats_agree_with_one_another(benchmark_type):
    stats = run(benchmark_type, Spy(), 4, 1, 50)
    assert stats.latency_avg_ms == pytest.approx(stats.total_time_seconds * 1e3 * 4 / 50)
    assert stats.iters_per_second == pytest.approx(50 / stats.total_time_seconds)
    assert stats.benchmark_config.num_calling_threads == 4


def test_the_text_starts_with_these_four_lines(benchmark_type):
    duration = r"\d+\.\d{3}(us|ms|s)"
    assert re.match(
        rf"Average latency per example: {duration}\n"
        r"Total number of iterations: 100\n"
        r"Total number of iterations per second \(across all threads\): \d+\.\d\d\n"
        rf"Total time: {duration}($|\n)",
        str(run(benchmark_type, Spy())),
    )


def test_no_inputs_is_a_runtime_error_that_names_add_input(benchmark_type):
    with pytest.raises(RuntimeError, match=r"add_input\(\)"):
        benchmark_type(Spy()).benchmark()
