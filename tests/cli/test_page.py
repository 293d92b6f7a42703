import json
import math
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import asyncmon as mon
from asyncmon._text.sections import Paragraph, Sentence, TextTable
from asyncmon.bench import ThroughputBenchmark, sweep
from asyncmon.runs._report import sections
from asyncmon.testing import capture
from tests.runs import planted, sampled
from tests.runs.planted import FORWARD, Job

pytest.importorskip("plotly")

MARKUP = "</script></title><img src=x onerror=document.write(1)><a href='x'>%{y}&amp;</a>\"<!--"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag not in ("script", "style"):
            self.texts.append(data)

    def with_class(self, name):
        return [each for _, each in self.tags if name in (each.get("class") or "").split()]

    @property
    def figures(self):
        return [json.loads(plot["data-figure"]) for plot in self.with_class("plot")]


@pytest.fixture
def page(cli, write):
    def make(events, name="run.jsonl"):
        done = cli("report", write(events, name), "--html", "page.html")
        assert done.code == 0, done.err
        return Page(Path("page.html").read_text("utf-8"))

    return make


def swept(bus, name):
    bench = ThroughputBenchmark(lambda: None, name=name, bus=bus)
    bench.add_input()
    with capture(bus=bus) as events:
        result = sweep(bench, num_calling_threads=[2, 1], num_iters=20)
    return result, list(events)


def test_a_curve_has_the_mean_within_quantile_bands(page, window):
    [figure] = page(window("x", np.arange(1, 101) * step, step) for step in (1, 2)).figures
    traces = {trace["name"]: trace for trace in figure["data"]}
    assert traces["mean"]["x"] == [1, 2]
    for name, value in {"p1": 1, "p10": 10, "mean": 50.5, "p90": 90, "p99": 99}.items():
        assert traces[name]["y"] == pytest.approx([value, 2 * value], rel=0.0055)


@pytest.mark.parametrize(("value", "span"), [(3e-4, [0, 6e-4]), (-5, [-10, 0])])
def test_a_constant_is_drawn_to_its_own_scale(page, window, value, span):
    [figure] = page(window("lr", [value], step) for step in (1, 2)).figures
    assert figure["layout"]["yaxis"]["range"] == span


def test_a_timers_distribution_holds_all_its_samples(page, window):
    curve, spread = page(window("t", [0.001] * 3 + [1], second=n, unit="s") for n in (0, 1)).figures
    assert (curve["layout"]["xaxis"]["type"], spread["layout"]["xaxis"]["type"]) == ("date", "log")
    [area] = spread["data"]
    shares = area["y"][1:-1:2]
    assert (shares[0], shares[-1], sum(shares)) == (0.75, 0.25, 1)
    assert (area["x"][0], area["x"][-1]) == pytest.approx((0.001, 1))


def test_a_sweep_is_drawn_as_latency_against_throughput(page, bus):
    result, events = swept(bus, "noop")
    load, *each = page(events).figures
    runs = result.runs[::-1]
    assert len(each) == 2
    assert load["data"][1]["x"] == [run.iters_per_second for run in runs]
    assert load["data"][1]["y"] == [run.latency.quantile(0.99) for run in runs]
    assert load["data"][1]["text"] == ["1", "2"]


def run_page(cli, *folders):
    assert cli("report", *folders, "--html", "page.html").code == 0
    return Page(Path("page.html").read_text("utf-8"))


def test_the_findings_come_first_and_the_stack_adds_up_to_the_step(cli):
    stall = planted.event("asyncmon.stall", 1, 9, timer="t", age=5.0)
    Job(20, noise=0, more=lambda step, *_: [stall] * (step == 9)).run("run")
    Job(20, noise=0, first_step=15, began=50.0, identity={"attempt": 2}).run("run")
    shown = run_page(cli, "run")
    assert shown.texts.index("stall") < shown.texts.index("Where the time goes")
    stack = shown.figures[0]
    assert sum(trace["y"][-1] for trace in stack["data"]) == pytest.approx(0.1002)
    assert len(stack["data"]) == 5
    marks = {each["text"]: each["x"] for each in stack["layout"]["annotations"]}
    assert marks == {"attempt 2": 15, "stall": 9}


def test_of_many_ranks_the_one_that_stands_out_has_the_colour(cli):
    Job(8, 64, {FORWARD: 0.1}, 0.01, extra=lambda part, step, rank: rank == 37).run("run")
    shown = run_page(cli, "run", "-m", FORWARD)
    [lines] = [each["data"] for each in shown.figures if len(each["data"]) == 64]
    assert len({each["line"]["color"] for each in lines}) == 2
    assert lines[-1]["y"][-1] == pytest.approx(1.1, rel=0.01)
    assert shown.texts[shown.texts.index("rank=37") + 1] == "63 others"


def test_several_runs_share_each_chart(cli):
    for seed, name in enumerate("ab"):
        Job(10, identity={"run_id": name, "config": {"seed": seed, "same": 1}}).run(name, seed)
    shown = run_page(cli, "a", "b", "-m", "loss")
    assert [len(each["data"]) for each in shown.figures] == [1, 1, 2]
    assert ("seed" in shown.texts, "same" in shown.texts) == (True, False)


def test_a_new_section_shows_on_the_terminal_and_the_page(cli, monkeypatch):
    def logs(reports):
        yield TextTable("Logs", ["count"], [["read", str(len(reports[0]["logs"]))]])
        yield Paragraph([Sentence(MARKUP)])

    monkeypatch.setattr(sections, "SECTIONS", [*sections.SECTIONS, logs])
    Job(5).run("run")
    assert cli("report", "run").out.endswith(f"\nread      1\n\n{MARKUP}\n")
    assert run_page(cli, "run").texts[-6:] == ["Logs", "name", "count", "read", "1", MARKUP]


def test_extreme_values_can_be_drawn(page, window):
    cases = [[0, 0], [-1e308, 1e308], [5e-324, 1.7e308], [math.nan], [1, 1 + 1e-15], [-2, -1]]
    events = [window(str(values), values, step, unit="s") for values in cases for step in (0, 1)]
    assert len(page(events).figures) == len(cases) + 4


def test_the_page_is_refused_before_any_reading_if_it_cannot_be_made(cli, write, monkeypatch):
    log = write([mon.Event("e")])
    before = log.read_bytes()
    assert "that is no page" in cli("report", "--html", log, "other.jsonl").error
    assert "no folder" in cli("report", log, "--html", "no/page.html").error
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert "asyncmon's 'html' extra" in cli("report", log, "--html", "page.html").error
    assert log.read_bytes() == before


def in_browser(tmp_path):
    """page.html, once its scripts have run."""
    if not (chromium := shutil.which("chromium")):
        stop = pytest.fail if os.environ.get("ASYNCMON_REQUIRE_TOOLS") else pytest.skip
        stop("chromium is not on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += ["--enable-logging=stderr", "--dump-dom", (tmp_path / "page.html").as_uri()]
    done = subprocess.run([chromium, *flags], capture_output=True, encoding="utf-8", check=True)
    assert "CONSOLE" not in done.stderr  # a script's error, or a request that the policy stopped
    return Page(done.stdout)


def test_the_filter_keeps_the_rows_and_charts_of_one_name(page, window, tmp_path):
    page(window(name, [step]) for name in ("Loss", "lr") for step in (1, 2))
    typing = """<script>
        const input = document.querySelector("input");
        input.value = "loss";
        input.dispatchEvent(new Event("input"));
        document.querySelectorAll("[hidden]").forEach((each) => each.remove());
    </script>"""
    file = tmp_path / "page.html"
    unlocked = file.read_text("utf-8").replace("Content-Security-Policy", "x", 1)
    file.write_text(unlocked + typing, "utf-8")
    texts = in_browser(tmp_path).texts
    assert (texts.count("Loss"), texts.count("lr")) == (2, 0)


def test_a_browser_draws_it_offline_and_markup_stays_text(page, window, bus, tmp_path):
    events = [
        window(MARKUP, [step, 2], step, labels={MARKUP: MARKUP}, unit=MARKUP) for step in range(5)
    ]
    events += [window("wait", [0.01, 0.5], 0, unit="s"), mon.Event(MARKUP, data={MARKUP: 1})]
    stall = mon.Event("asyncmon.stall", data={"timer": MARKUP, "stack": f"one\n{MARKUP}\n"})
    stall.context = {"request": MARKUP}
    written = page([*events, stall, *swept(bus, MARKUP)[1]], "<img src=x>.jsonl")

    shown = in_browser(tmp_path)
    assert len(shown.with_class("js-plotly-plot")) == len(written.figures) == 6
    assert len([line for line in shown.with_class("js-line") if line.get("d")]) >= 5
    assert not {tag for tag, _ in shown.tags} & {"img", "a", "link", "iframe"}
    assert [each for tag, each in shown.tags if tag == "script"] == [{}, {}, {}]
    assert f"one\n{MARKUP}" in shown.texts
    assert f"{MARKUP} {{{MARKUP}={MARKUP}}} ({MARKUP})" in shown.texts
    assert "".join(shown.texts).count(MARKUP) == "".join(written.texts).count(MARKUP)
    assert "onerror" not in json.dumps(written.figures)


def test_a_browser_draws_the_flame_graph_and_its_frames_stay_text(cli, tmp_path):
    samples = [
        sampled.running(1, sampled.own(MARKUP, 1), sampled.own("parse", 2), timer=MARKUP),
        sampled.awaiting(40, sampled.own("call", 3), "acquire"),
    ]
    log = planted.write(tmp_path / "log.jsonl", [planted.start(), sampled.stacks(1, *samples)])
    assert cli("report", log, "--html", "page.html", "--stacks", "stacks.txt").code == 0
    shown = in_browser(tmp_path)
    assert len(shown.with_class("slice")) == 6
    assert {"running, 1 s", "awaiting, 40 s", f"{MARKUP} (job.py:1)"} <= set(shown.texts)
    assert not {tag for tag, _ in shown.tags} & {"img", "a", "link", "iframe"}
    escaped = MARKUP.replace(";", ",")
    assert Path("stacks.txt").read_text().splitlines() == [
        "awaiting;call (job.py:3);Semaphore.acquire (asyncio.locks.py:1) 40000",
        f"running;{escaped};{escaped} (job.py:1);parse (job.py:2) 1000",
    ]


def test_stacks_are_not_written_over_a_log_or_from_nothing(cli, tmp_path):
    log = planted.write(tmp_path / "log.jsonl", [planted.start()])
    assert "no stacks" in cli("report", log, "--stacks", "stacks.txt").error
    planted.write(log, [sampled.stacks(1, sampled.running(1, sampled.own("parse", 2)))])
    before = log.read_text()
    assert "log.jsonl" in cli("report", log, "--stacks", log).error
    assert log.read_text() == before
