import contextlib
import threading

import anyio
import pytest

from asyncmon.bench import ThroughputBenchmark
from asyncmon.bench._callers.processes import _pack
from asyncmon.bench._callers.threads import ThreadGroup
from asyncmon.bench._callers.worker import _unpack

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def state():
    return (
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.empty(1).device.type,
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.get_num_threads(),
    )


def test_inference_mode_and_the_default_device_reach_callers(bench_of, as_model):
    seen = set()
    with torch.inference_mode(), torch.device("meta"):
        expected = state()
        bench_of(as_model(lambda: seen.add(state()))).benchmark(3)
    assert seen == {expected}
    assert expected[:3] == (True, False, "meta")


def test_a_dispatch_mode_sees_the_callers_operators(bench_of):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    seen, bench = [], bench_of(torch.neg, torch.ones(1))
    with Watch():
        bench.benchmark(2, 0, 5)
    assert seen == [torch.ops.aten.neg.default] * 5


@pytest.mark.anyio
@pytest.mark.parametrize("gets_to_work", [True, False])
async def test_reused_worker_threads_get_their_torch_state_back(
    bench_of, monkeypatch, gets_to_work
):
    def wait_at_the_barrier(group):
        used.add(threading.current_thread())
        if not gets_to_work:
            raise KeyError

    before, used = state(), set()
    monkeypatch.setattr(ThreadGroup, "_wait", wait_at_the_barrier)
    with (
        torch.inference_mode(),
        torch.device("meta"),
        torch.autocast("cpu", torch.float16),
        contextlib.suppress(KeyError),
    ):
        await bench_of(int).abenchmark(intra_op_threads=before[-1] + 1)
    [worker], after = used, {}

    def look(together):
        after[threading.current_thread()] = state()
        together.wait()

    while worker not in after:  # Take ever more threads from the pool at once, until it is one.
        together = threading.Barrier(len(after) + 1, timeout=60)
        async with anyio.create_task_group() as group:
            for _ in range(together.parties):
                group.start_soon(anyio.to_thread.run_sync, look, together)
    assert after[worker] == before


@pytest.mark.parametrize("fails", [False, True])
def test_intra_op_threads_holds_for_the_run_and_is_put_back(bench_of, as_model, fails):
    before, seen = torch.get_num_threads(), set()

    def model():
        seen.add(torch.get_num_threads())
        if fails:
            raise KeyError

    try:
        stats = bench_of(as_model(model)).benchmark(2, intra_op_threads=before + 1)
        assert stats.environment["intra_op_threads"] == before + 1
    except KeyError:
        assert fails
    assert seen == {before + 1}
    later = threading.Thread(target=lambda: seen.add(torch.get_num_threads()))
    later.start()
    later.join()
    assert seen == {before + 1, before}
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("outer_sets_it", [True, False])
def test_intra_op_threads_is_refused_while_runs_overlap(bench_of, outer_sets_it):
    options = [{"intra_op_threads": 1}, {}]
    outer, inner = options if outer_sets_it else reversed(options)
    bench = bench_of(lambda: bench_of(int).benchmark(**inner))
    with pytest.raises(RuntimeError, match=r"intra_op_threads.*overlap"):
        bench.benchmark(**outer)
    assert bench_of(int).benchmark(intra_op_threads=1).num_iters == 100


def test_a_compiled_model_is_not_compiled_again_for_callers(bench_of):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, x = torch.compile(torch.nn.Linear(4, 4), backend=backend), torch.ones(2, 4)
    with torch.no_grad(), torch.autocast("cpu"):
        model(x)
        assert bench_of(model, x).benchmark(3).num_iters == 100
    assert len(graphs) == 1


def test_an_exported_program_runs(bench_of):
    model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    bench = bench_of(torch.export.export(model, (x,)), x)
    assert torch.equal(bench.run_once(x), model(x))
    assert bench.benchmark(2).num_iters == 100


def test_the_rows_of_a_data_set_are_sent_to_a_process_with_one_copy_of_it(bench_of):
    data = torch.randn(50, 2000)
    job = _pack(bench_of(torch.neg, *data, data.view(torch.int32))._workload)
    assert len(job) < 2.5 * data.nbytes  # Once for each dtype.
    *rows, bits = (args[0] for args, _ in _unpack(job)[1].inputs)
    assert torch.equal(torch.stack(rows), data)
    assert torch.equal(bits, data.view(torch.int32))


def test_a_module_with_an_async_forward_runs_on_tasks(bench_of):
    class Remote(torch.nn.Module):
        async def forward(self):
            ran.append(await anyio.sleep(0))

    ran = []
    assert bench_of(Remote()).benchmark().benchmark_config.callers == "task"
    assert len(ran) == 110


def test_a_script_module_runs_once_and_keeps_its_class_name():
    bench = ThroughputBenchmark(torch.jit.script(torch.nn.ReLU()))
    assert (bench.name, bench.run_once(input=-torch.ones(1)).item()) == ("ReLU", 0)


def test_gradients_are_a_warning_for_torch_models_only(bench_of):
    bench = bench_of(torch.nn.Linear(1, 1), torch.ones(1))
    assert "gradients" in bench.benchmark().warnings
    assert "gradients" not in bench_of(int).benchmark().warnings
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert "gradients" not in bench.benchmark().warnings


def test_intra_op_threads_count_towards_oversubscription(bench_of, monkeypatch):
    monkeypatch.setattr("asyncmon.bench._engine.environment._cores", lambda: 4)
    bench = bench_of(torch.neg, torch.ones(1))
    assert "oversubscribed" not in bench.benchmark(2, intra_op_threads=2).warnings
    assert "(2 × 3)" in bench.benchmark(2, intra_op_threads=3).warnings["oversubscribed"]


def test_the_clock_is_read_after_the_accelerator_is_idle(
    bench_of, as_model, virtual_time, monkeypatch
):
    queued = []

    def synchronize(device):
        assert device.type == "meta"
        virtual_time.spend(sum(queued))
        queued.clear()

    monkeypatch.setattr("asyncmon._torch.devices.active_device", lambda: torch.device("meta"))
    monkeypatch.setattr("asyncmon._torch.devices.device_name", lambda: "stand-in")
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    model = as_model(lambda x: queued.append(0.003))
    stats = bench_of(model, torch.ones(1, device="meta")).benchmark()
    assert (stats.latency.min, stats.latency.max) == (0.003, 0.003)
    assert stats.environment["accelerator"] == "stand-in"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_call_on_a_gpu_leaves_nothing_queued(bench_of):
    idle = []

    def model(x):
        idle.append(torch.cuda.current_stream().query())
        return x @ x

    bench_of(model, torch.ones(4096, 4096, device="cuda")).benchmark(1, 1, 5)
    assert all(idle[1:])


@pytest.mark.parametrize(("allocated", "waits"), [(0, False), (512, True)])
def test_a_cpu_model_on_a_mac_waits_for_no_device(bench_of, monkeypatch, allocated, waits):
    waited = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: allocated)
    stats = bench_of(torch.neg, torch.ones(1)).benchmark()
    assert (bool(waited), stats.environment["accelerator"]) == (waits, "mps" if waits else None)


def test_a_torch_future_is_waited_for(bench_of):
    def model():
        future = torch.futures.Future()
        threading.Timer(0.001, future.set_result, [7]).start()
        return future

    assert bench_of(model, check=lambda result: result == 7).benchmark(1, 0, 3).num_iters == 3


def test_a_batch_size_repeats_or_cuts_a_tensors_rows(bench_of):
    seen, x = [], torch.arange(3.0).requires_grad_()
    for size in (2, 5):
        bench_of(seen.append, x).benchmark(1, 0, 1, batch_size=size)
    assert [batch.tolist() for batch in seen] == [[0, 1], [0, 1, 2, 0, 1]]
    assert all(batch.is_leaf and batch.requires_grad for batch in seen)


def test_a_timeout_keeps_the_torch_state(bench_of):
    seen = set()
    with torch.inference_mode(), torch.autocast("cpu"):
        bench_of(lambda: seen.add(state())).benchmark(timeout=1000)
        assert seen == {state()}
