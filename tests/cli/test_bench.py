import json
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from asyncmon.bench import Repeats, load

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
    flags = "--capacity --latency-limit 0.001us --quantile 0.5 --start-rate 5000 -n 10"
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
