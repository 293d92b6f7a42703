import html
import json
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from asyncmon import Summary
from asyncmon.bench import Repeats, load, ramp

HOPELESS_SEARCH = "--capacity --latency-limit 0.001us --quantile 0.5 --start-rate 5000"
MODELS = """
    import itertools, os

    calls = itertools.count()

    def noop(): pass
    async def anoop(): pass
    def echo(*args, **kwargs): print(args, kwargs)
    def chatty(): print("from Python"); os.write(1, b"from C")
    def flaky(): return 1 / (next(calls) % 2)
    def rude(): raise ValueError("first\\n\\x1b[2J[/red]second")
    def build(): return noop
    def several(): yield from [1, (2, 3), {"x": 4}]
    def nothing(): return []
    def grouped(): raise ExceptionGroup("tasks", [ExceptionGroup("more", [KeyError("inner")])])
    def base(): raise GeneratorExit
    def mixed(): raise BaseExceptionGroup("tasks", [KeyboardInterrupt(), KeyError("cause")])

    def words(): yield from ['a', 'bc']
    def rows(): return [([1, 2],)]
    def slow(): import time; time.sleep(0.005)

    class Model:
        def __call__(self): pass
"""


@pytest.fixture(autouse=True)
def models(tmp_path):
    (tmp_path / "toys.py").write_text(textwrap.dedent(MODELS))


@pytest.fixture
def saved(cli):
    """Save repeats whose runs took these times."""
    assert cli("bench", "toys:noop", "-n", 10, "--save", "run.json").code == 0
    run = load("run.json")

    def save(name, times, **environment):
        runs = [
            replace(run, total_time_seconds=time, environment=run.environment | environment)
            for time in times
        ]
        Repeats(tuple(runs)).save(name)
        return name

    return save


@pytest.mark.parametrize("name", ["noop", "anoop", "Model", "build()", "Model.__name__.upper"])
@pytest.mark.parametrize("source", ["toys", "toys.py"])
def test_a_target_is_an_attribute_of_a_module_or_a_file(cli, source, name):
    result = cli("bench", f"{source}:{name}", "-n", 7, "--json").json
    assert (result["kind"], result["name"], result["num_iters"]) == ("run", f"{source}:{name}", 7)


def test_a_run_prints_a_table_and_a_histogram_of_all_its_calls(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = cli("bench", "toys:noop", "-n", 50, "-r", 5000, "--latency-limit", "1m").out
    assert re.search(
        r"50 calls in .*Goodput.*p99.*queue time.*service time.*█.*Too few", text, re.S
    )
    assert sum(map(int, re.findall(r"s to .*s +(\d+) ", text))) == 50
    assert max(map(len, text.splitlines())) <= 80


def test_each_flag_reaches_the_engine(cli):
    flags = "-c 2 --callers task -r 900.5 --arrivals constant -d 20ms --warmup 3 --seed 5"
    flags += " --latency-limit 1.5 --max-queue-time 2m --count-errors --interval 10ms --name mine"
    result = cli("bench", "toys:anoop", *flags.split(), "--json").json
    expected = {"num_calling_threads": 2, "callers": "task", "rate": 900.5, "arrivals": "constant"}
    expected |= {"duration": 0.02, "num_warmup_iters": 3, "seed": 5, "latency_limit": 1.5}
    expected |= {"max_queue_time": 120, "on_error": "count", "interval": 0.01}
    assert result["name"] == "mine"
    assert result["benchmark_config"].items() >= expected.items()


def test_streams_checks_and_objectives_reach_the_engine(cli):
    flags = "-n 3 --tokens builtins:len --check builtins:all --timeout 1m --order sequential"
    result = cli("bench", "toys:words", *flags.split(), "--objective", "ttft=1m", "--json").json
    assert (result["num_tokens"], result["num_over_limit"]) == (9, 0)
    expected = {"timeout": 60, "order": "sequential", "objectives": {"ttft": 60}}
    assert result["benchmark_config"].items() >= expected.items()
    assert "CheckFailed" in cli("bench", "toys:noop", "--check", "builtins:bool").error


def test_arrivals_are_replayed_or_shaped(cli):
    def arrivals(*flags):
        return cli("bench", "toys:anoop", *flags, "--json").json["benchmark_config"]["arrivals"]

    Path("times.txt").write_bytes("\ufeff# seconds\r\n0\r\n0.01 \r\n\r\n2e-2".encode())
    assert arrivals("--arrivals", "times.txt", "-c", "auto") == [0, 0.01, 0.02]
    assert arrivals("--bursts", "2:10ms", "-d", "20ms") == [0, 0, 0.01, 0.01]
    assert arrivals("--ramp", "0:2000", "-d", "20ms") == ramp(0, 2000, 0.02)


def test_a_sweep_of_batch_sizes_shows_items_and_memory(cli):
    flags = "--input-factory toys:rows --batch-size 1,64 -n 5"
    text = cli("bench", "builtins:len", *flags.split()).out
    assert re.search(r"best with batch_size=\d+, .* items a second.*items/s.*memory", text, re.S)


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ("noop --require p99<1h --require throughput>=0.001 --require peak_memory<900GB", None),
        ("slow --require p99.9<1ms", "p99.9<1ms is not met: it is "),
        ("noop --require peak_memory<1MiB", " MB"),
        ("noop --require ttft_p50<1h", "has no ttft_p50"),
        ("words --require ttft_p50<1h --require tokens_per_second>0", None),
        ("flaky --require errors<=50%", None),
        ("flaky --require errors<1%", "it is 50.00%"),
        ("flaky --require errors<=4", "it is 5"),
        ("flaky --count-errors --require p99<1h", "5 of the calls failed"),
        ("slow -r 1e6 --max-queue-time 1ms --require p99<1h", "overloaded"),
        ("slow -c 1,2 --require mean<1ms", "with callers=2, mean<1ms"),
        (f"noop {HOPELESS_SEARCH} --require capacity>1", "no rate"),
    ],
)
def test_a_requirement_that_is_not_met_gives_exit_code_1(cli, args, reason):
    done = cli("bench", *f"toys:{args}".split(), "-n", 10, "--warmup", 0, "--save", "r.json")
    assert done.code == (1 if reason else 0)
    assert reason in done.err if reason else not done.err
    assert load("r.json")


def test_a_model_that_fails_more_does_not_pass_the_gate(cli):
    flags = "--count-errors --fail-over 5% --repeats 2 -n 10 --warmup 0"
    done = cli("compare", "toys:slow", "toys:flaky", *flags.split())
    assert (done.code, "fails more" in done.out, "Faster" in done.out) == (1, True, False)


def test_json_is_all_that_is_printed_even_from_process_callers(cli):
    done = cli("bench", "toys.py:chatty", "--callers", "process", "-n", 3, "--json")
    assert done.json["num_iters"] == 3
    assert "from C" in done.err
    assert "from Python" in cli("bench", "toys.py:chatty", "-n", 3, "--json").err


def test_a_list_sweeps_and_its_events_go_to_a_log(cli):
    done = cli("bench", "toys:noop", "-c", "1,3", "-n", 9, "--log", "b.jsonl", "--save", "s.json")
    assert re.search(r"best with callers=[13].*█", done.out, re.S)
    assert load("s.json").values == (1, 3)
    assert [run["callers"] for run in cli("report", "b.jsonl", "--json").json["benchmarks"]] == [
        1,
        3,
    ]


def test_a_capacity_search_takes_its_flags(cli):
    flags = f"{HOPELESS_SEARCH} -n 10"
    done = cli("bench", "toys:noop", *flags.split(), "--tolerance", "50%", "--save", "c.json")
    assert re.search(r"no rate kept the p50 within 1.00 ns.*5000 .* failed", done.out, re.S)
    assert load("c.json").runs[0].benchmark_config.rate == 5000


def test_counted_errors_are_reported_also_when_no_call_succeeds(cli):
    counted = ["--count-errors", "--warmup", 0, "-n", 10]
    assert cli("bench", "toys:flaky", *counted, "--json").json["num_errors"] == 5
    text = cli("bench", "toys:rude", *counted, "--repeats", 2).out
    assert "10 of 10 calls failed" in text
    assert "\x1b" not in text


def test_a_factory_may_give_several_calls_of_each_form(cli):
    done = cli("bench", "toys:echo", "--input-factory", "toys:several", "-n", 1, "--json")
    assert set(done.err.splitlines()) == {"(1,) {}", "(2, 3) {}", "() {'x': 4}"}


def test_progress_shows_on_a_terminal_only(cli, monkeypatch):
    args = "bench", "toys:noop", "-c", "1,2", "-n", 9, "--json"
    assert cli(*args).err == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    done = cli(*args)
    assert re.search(r"Run 1/2 callers=1.* 50%.*p99.*Run 2/2 callers=2.*100%", done.err, re.S)
    assert done.json["values"] == [1, 2]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("toys:nope", "toys has no 'nope'; it has "),
        ("toys.py", "as in toys.py:model"),
        ("toys:", "not of the form"),
        ("absent.py:x", "absent.py: no such file"),
        ("absent.pt", "absent.pt: no such file"),
        ("absent:x", "No module named 'absent'"),
        ("toys:calls", "or another callable"),
        ("toys:rude", r"ValueError: first \x1b[2J[/red]second (toys.py:11)"),
        ("toys:grouped", "failed: KeyError: 'inner'"),
        ("toys:mixed", "failed: KeyError: 'cause'"),
        ("toys:base", "failed: GeneratorExit"),
        ("toys:rude()", "toys:rude() failed"),
        ("toys:Model.__call__", "give each argument an --input"),
        ("toys:anoop --callers process", "callers='task'"),
        ("toys:noop -i 8,3", "'8,3' is no shape"),
        ("toys:noop -i 8 --input-file x", "only one of"),
        ("toys:noop --input-file x.pt", "x.pt: No such file"),
        ("toys:noop --input-factory toys:nothing", "gives no input"),
        ("toys:noop -n 5 -d 1", "give only one"),
        ("toys:noop -d soon", "--duration 'soon'"),
        ("toys:noop -c 1.5", "--concurrency '1.5'"),
        ("toys:noop -r 1,000", "--rate '1,000'"),
        ("toys:noop -r nan", "--rate 'nan'"),
        ("toys:noop -r 1,2 -c 1,2", "do not go together"),
        ("toys:noop --arrivals constant", "add --rate"),
        ("toys:noop --capacity", "needs --latency-limit"),
        ("toys:noop --quantile 0.9", "guide --capacity"),
        ("toys:noop --save no/r.json", "no folder no"),
        ("toys:noop --log .", "that is a folder"),
        ("toys:noop --require p99", "in quotes"),
        ("toys:noop --require p99<50", "needs a unit"),
        ("toys:noop --require speed>5", "no figure 'speed'"),
        ("toys:noop --require peak_memory<5", "500MB"),
        ("toys:noop --require capacity>5", "needs --capacity"),
        ("toys:noop --objective ttfb=1s", "ttft=200ms"),
        ("toys:noop --objective ttft=200", "needs a unit"),
        ("toys:noop -c auto", "add --rate"),
        ("toys:noop -c auto -r 5", "need an async model"),
        ("toys:noop --ramp 5", "10:200"),
        ("toys:noop --ramp 1:5 -r 5", "give one"),
        ("toys:noop --bursts 5:1s -n 5", "drop --iters"),
        ("toys:noop --arrivals bursty", "a file of times"),
        ("toys:noop --arrivals toys.py", "toys.py, line 2"),
        ("toys:noop --batch-size 4", "batch_size needs"),
    ],
)
def test_a_mistake_gets_one_line(cli, args, words):
    assert words in cli("bench", *args.split()).error


@pytest.mark.parametrize(
    ("name", "source", "words"),
    [
        ("script", "raise SystemExit(3)", "SystemExit: 3 (script.py:1)"),
        ("script", "def (", "SyntaxError"),
        ("json", "x = print", "already in use"),
    ],
)
def test_a_file_that_cannot_be_imported_gets_one_line(cli, name, source, words):
    Path(f"{name}.py").write_text(source)
    assert words in cli("bench", f"{name}.py:x").error


@pytest.mark.parametrize("option", ["--save", "--log", "--profile"])
def test_no_output_goes_into_a_file_of_another_kind(cli, option):
    before = Path("toys.py").read_text()
    assert "would damage" in cli("bench", "toys:noop", "-n", 1, option, "toys.py").error
    assert Path("toys.py").read_text() == before


def test_an_output_may_be_written_again_whatever_its_name(cli):
    for _ in range(2):
        assert cli("bench", "toys:noop", "-n", 1, "--save", "a", "--log", "b").code == 0
    assert len(cli("report", "b", "--json").json["benchmarks"]) == 2
    assert "no saved result" in cli("bench", "toys:noop", "-n", 1, "--save", "b").error


def test_repeats_show_their_whole_seeds(cli):
    text = cli("bench", "toys:noop", "-n", 1, "--repeats", 2, "--seed", 20260301, "--log", "b").out
    assert "seed=20260302" in cli("report", "b").out
    assert re.findall(r"^\d{8}", text, re.M) == ["20260301", "20260302"]


def test_the_traceback_is_there_on_request(cli):
    assert "in rude" in cli("bench", "toys:rude", "--traceback").err


@pytest.mark.parametrize(
    ("times", "code", "verdict", "remark"),
    [
        ([1.2, 1.201, 1.199], 1, "Slower: time per call +20.0%", "over 5% slower"),
        ([1.02, 1.021, 1.019], 0, "Slower: time per call +2.0%", ""),
        ([0.5, 0.501, 0.499], 0, "Faster: time per call -50.0%", ""),
        ([0.7, 1.2, 2.0], 0, "Inconclusive", "does not rule out 5%"),
    ],
)
def test_compare_fails_only_a_slowdown_that_is_large_and_certain(
    cli, saved, times, code, verdict, remark
):
    sides = saved("old.json", [1, 1.001, 0.999]), saved("new.json", times)
    done = cli("compare", *sides, "--fail-over", "5%")
    assert done.code == code
    assert verdict in done.out
    assert remark in done.err if remark else not done.err
    assert cli("compare", *sides).code == 0
    assert json.loads(cli("compare", *sides, "--fail-over", "5%", "--json").out)["ratio"] > 0


def test_compare_warns_when_the_machines_differ(cli, saved):
    text = cli("compare", saved("a", [1, 2]), saved("b", [1, 2], cpu="[red]Z80\x1b")).out
    assert re.search(r"Warning: The machines differ: cpu .*\[red]Z80\\x1b", text)


def test_compare_refuses_in_one_line_what_it_cannot_judge(cli, saved):
    good = saved("good.json", [1, 2])
    Path("other.json").write_text("[]")
    assert "--repeats 10 --save" in cli("compare", good, "run.json").error
    assert "not a saved benchmark result" in cli("compare", good, "other.json").error
    assert "No such file" in cli("compare", "absent.json", good).error
    assert "two results, or two targets" in cli("compare", good, "toys:noop").error
    assert "--rate has no effect" in cli("compare", good, good, "-r", 5).error
    assert "would replace" in cli("compare", good, good, "--save", f"./{good}").error
    assert "such as 5%" in cli("compare", good, good, "--fail-over", "0.05").error
    assert "one value" in cli("compare", "toys:noop", "toys:noop", "-c", "1,2").error


def test_two_checkouts_of_a_model_each_get_their_own_modules(cli):
    for side in ("old", "new"):
        Path(side, "parts").mkdir(parents=True)
        Path(side, "parts", "layers.py").write_text(f"def call(): print({side!r})")
        Path(side, "net.py").write_text("from parts.layers import call")
    flags = "--repeats 2 -n 1 --warmup 0 --metric mean --json"
    done = cli("compare", "old/net.py:call", "new/net.py:call", *flags.split())
    assert done.err.split() == ["old", "new", "new", "old"]
    assert done.json["metric"] == "mean"


SAVED = sorted((Path(__file__).parent.parent / "samples").glob("bench-v*.json"))


def figures_in(page):
    """For each figure's title, its traces."""
    found = re.findall(r'<figcaption><b>(.*?)</b>.*?data-figure="(.*?)"', Path(page).read_text())
    return {title: json.loads(html.unescape(figure))["data"] for title, figure in found}


def test_report_shows_saved_results_of_every_kind_and_version_together(cli):
    pytest.importorskip("plotly")
    text = cli("report", *SAVED).out
    assert all(path.name in text for path in SAVED)
    assert len(cli("report", *SAVED, "--json").json["results"]) == len(SAVED)
    assert cli("report", *SAVED, "--html", "all.html").code == 0
    figures = figures_in("all.html")
    assert len(figures["Latency"]) == len(SAVED) + 3  # A comparison has two sides.
    assert {"TTFT", "TPOT, p99", "Goodput", "Items a second"} <= set(figures)


def test_sweeps_are_overlaid_and_names_stay_text(cli):
    pytest.importorskip("plotly")
    for name in ("a", "b"):
        outputs = "--name", "<img src=x>", "--save", f"{name}.json", "--html", f"{name}.html"
        assert cli("bench", "toys:noop", "-c", "2,1", "-n", 5, *outputs).code == 0
    assert len(figures_in("a.html")["Calls a second"]) == 1
    assert cli("report", "a.json", "b.json", "--html", "both.html").code == 0
    curves = figures_in("both.html")["Calls a second"]
    for curve, name in zip(curves, "ab", strict=True):
        rates = [run.iters_per_second for run in load(f"{name}.json").runs]
        assert (curve["x"], curve["y"]) == ([1, 2], rates[::-1])
    assert "<img src=x>" not in Path("both.html").read_text()


@pytest.mark.parametrize(
    ("requirement", "code"),
    [("p99<2s", 2), ("throughput>0.9", 2), ("p99<500ms", 1), ("throughput>5", 1), ("p99<4s", 0)],
)
def test_a_requirement_does_not_blame_the_model_for_a_lack_of_cores(
    cli, saved, monkeypatch, requirement, code
):
    times = Summary.of([3.0] * 10)
    run = replace(load("run.json"), latency=times, service_time=times, total_time_seconds=30.0)
    starved = replace(run, cpu_time=10.0, core_wait=20.0)
    monkeypatch.setattr("asyncmon.bench._starvation._SHORTEST", 0)
    monkeypatch.setattr("asyncmon.bench.ThroughputBenchmark.benchmark", lambda *_, **__: starved)
    done = cli("bench", "toys:noop", "--require", requirement)
    assert (done.code, "no core for 67%" in done.err) == (code, code == 2)


@pytest.mark.parametrize(
    ("changes", "metric", "told"),
    [
        ({"cpu_time": 10.0, "core_wait": 20.0}, "mean", "short of cores"),
        ({"warnings": {"unknown_tpot": "Some."}}, "tpot", "no TPOT"),
    ],
)
def test_a_comparison_that_cannot_be_judged_does_not_pass(
    cli, saved, monkeypatch, changes, metric, told
):
    def side(name, seconds, **changes):
        times = Summary.of([seconds] * 10)
        fields = dict.fromkeys(("latency", "service_time", "tpot"), times)
        run = replace(load("run.json"), total_time_seconds=10 * seconds, **fields, **changes)
        Repeats((run,) * 5).save(name)

    monkeypatch.setattr("asyncmon.bench._starvation._SHORTEST", 0.1)
    side("old.json", 1.0)
    side("new.json", 3.0 if "core_wait" in changes else 1.0, **changes)
    done = cli("compare", "old.json", "new.json", "--metric", metric, "--fail-over", "5%")
    assert (done.code, told in done.err) == (2, True)


def test_a_limit_on_tpot_is_not_met_while_some_calls_have_none(cli, saved, monkeypatch):
    run = replace(load("run.json"), tpot=Summary.of([0.001]), warnings={"unknown_tpot": "Some."})
    monkeypatch.setattr("asyncmon.bench.ThroughputBenchmark.benchmark", lambda *_, **__: run)
    done = cli("bench", "toys:noop", "--require", "tpot_p99<1s")
    assert (done.code, "some calls have no TPOT" in done.err) == (1, True)
