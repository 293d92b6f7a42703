import json
import pickle
from pathlib import Path

import pytest

from asyncmon import bench as package
from asyncmon.bench import Capacity, Comparison, ExecutionStats, Repeats, Sweep, load

SAMPLES = Path(__file__).parent.parent / "samples"
KINDS = {kind.kind: kind for kind in (ExecutionStats, Sweep, Repeats, Capacity, Comparison)}


def sample(kind, version=1):
    return SAMPLES / f"bench-v{version}-{kind}.json"


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_each_version_opens_and_survives_another_save(kind, version, tmp_path):
    result = load(sample(kind, version))
    assert type(result) is KINDS[kind]
    result.save(tmp_path / "again.json")
    assert load(tmp_path / "again.json") == result == pickle.loads(pickle.dumps(result))


def test_version_1_keeps_its_meaning():
    run = load(sample("run"))
    assert (run.num_iters, run.benchmark_config.rate, run.service_time.max) == (20, 50, 0.01)
    assert run.goodput == json.loads(sample("run").read_text())["goodput"]
    assert (run.ttft.count, run.peak_memory, run.cpu_use) == (0, None, None)


def test_version_2_keeps_its_meaning():
    run = load(sample("run", 2))
    assert (run.ttft.max, run.tpot.max, run.itl.count, run.num_tokens) == (0.1, 0.01, 12, 15)
    assert (run.errors_by_kind, run.objectives) == ({"TimeoutError": 1}, {"ttft": 0.2})
    config = run.benchmark_config
    assert (config.arrivals, config.order) == ((0, 1, 2.5, 4), "sequential")
    assert load(sample("sweep", 2)).values == (1, 8)
    assert load(sample("capacity", 2)).latency_limit is None
    assert (run.num_input_tokens, run.num_cached_tokens, run.core_wait) == (0, None, 0)


def test_version_3_keeps_its_meaning():
    run = load(sample("run", 3))
    assert (run.num_input_tokens, run.num_cached_tokens, run.core_wait) == (256, 96, 0.25)
    assert "Tokens a call: 64 in (24 from the server's cache), 8 out" in str(run)


@pytest.mark.parametrize("options", [{}, {"rate": 1e-9, "duration": 0.01, "latency_limit": 1}])
def test_a_run_comes_back_equal_from_strict_json(bench_of, tmp_path, options):
    stats = bench_of(int).benchmark(**options)
    stats.save(tmp_path / "run.json")
    json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    assert load(tmp_path / "run.json") == stats


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("run", {"format": "other"}, "not a saved benchmark result"),
        ("run", {"version": 4}, "upgrade asyncmon"),
        ("run", {"version": "1"}, "the str '1'"),
        ("run", {"kind": "poem"}, "damaged"),
        ("run", {"latency": {}}, "damaged"),
        ("run", {"total_time_seconds": "long"}, "damaged"),
        ("run", {"benchmark_config": {"rate": -1}}, "damaged"),
        ("repeats", {"runs": []}, "damaged"),
        ("sweep", {"parameter": "colour"}, "damaged"),
    ],
)
def test_a_wrong_file_is_a_value_error_that_names_it(tmp_path, kind, change, words):
    (tmp_path / "x.json").write_text(json.dumps(json.loads(sample(kind).read_text()) | change))
    with pytest.raises(ValueError, match=f"x.json.*{words}"):
        load(tmp_path / "x.json")


@pytest.mark.parametrize("content", [b"", b"[1]", b"\x80\x04K\x01.", b"[" * 100_000], ids=len)
def test_a_file_that_is_no_json_object_is_a_value_error(tmp_path, content):
    (tmp_path / "x").write_bytes(content)
    with pytest.raises(ValueError, match="not a saved benchmark result"):
        load(tmp_path / "x")


def test_the_public_names_are_these():
    questions = {"sweep", "repeat", "find_capacity", "compare", "start_threads"}
    assert set(package.__all__) == {
        *("ThroughputBenchmark", "BenchmarkConfig", "BenchmarkExecutionStats"),
        *("ProfilerEventHandler", "profile", "load"),
        *("HttpTarget", "OpenAITarget", "RandomPrompt", "read_prompts", "ramp", "bursts"),
        *(kind.__name__ for kind in KINDS.values()),
        *questions,
        *(f"a{name}" for name in questions),
    }
