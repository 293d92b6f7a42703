import json
import math
import re
import tracemalloc
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import structlog

import asyncmon as mon
from asyncmon.bench import ThroughputBenchmark, sweep
from asyncmon.sinks import JsonlSink, StructlogSink, read_events
from asyncmon.testing import manual_clock
from asyncmon.training import watchdog

SAMPLES = Path(__file__).parent.parent / "samples"


def by_name(rows):
    return {row["name"]: row for row in rows}


def test_a_stats_figures_are_numpys_of_all_its_samples(cli, write, window):
    rng = np.random.default_rng(0)
    batches = [rng.normal(1, 3, size).round(1) for size in rng.choice([1, 2, 90], 1500)]
    log = write(window("x", batch, step) for step, batch in enumerate(batches))
    [row] = cli("report", log, "--json").json["stats"]
    pooled = np.concatenate(batches)
    exact = [len(pooled), pooled.sum(), pooled.mean(), pooled.std(), pooled.min(), pooled.max()]
    assert [row[k] for k in ("count", "sum", "mean", "stddev", "min", "max")] == pytest.approx(
        exact
    )
    quantiles = np.quantile(pooled, [0.5, 0.9, 0.99], method="inverted_cdf")
    assert [row["p50"], row["p90"], row["p99"]] == pytest.approx(quantiles, rel=0.0055)
    assert row["last"] == batches[-1][-1]


def test_odd_windows_add_up_as_their_summaries_merge(cli, write, window):
    odd = {
        "weighted": [([1, 2], [3, 1]), ([5], [0]), ([-4, 0], [0.5, 2]), ([7], None)],
        "weightless": [([1, 2], [0, 0])],
        "diverged": [([1, math.nan, 5], None), ([math.inf], None), ([], None)],
        "near 1e9": [([1e9 + 1, 1e9 - 1], None), ([1e9 + 2, 1e9], None)],
        "huge": [([1e308, 1.5e308], None), ([-1e308, 5e-324], None)],
    }
    log = write(window(name, v, 0, weights=w) for name, windows in odd.items() for v, w in windows)
    assert cli("report", log).code == 0
    for name, row in by_name(cli("report", log, "--json").json["stats"]).items():
        whole = mon.Summary.merge(each.summary for each in read_events(log) if each.stat == name)
        wanted = {k: getattr(whole, k) for k in ("count", "nonfinite", "weight", "mean", "stddev")}
        wanted["p50"] = whole.quantile(0.5)
        wanted = {k: value if math.isfinite(value) else None for k, value in wanted.items()}
        assert {key: row[key] for key in wanted} == pytest.approx(wanted), name


def test_the_trend_follows_the_steps_whatever_the_order_of_the_lines(cli, write, window):
    steps = np.random.default_rng(0).permutation(1024).tolist()
    log = write(window("x", [step], step) for step in steps)
    [row] = cli("report", log, "--json").json["stats"]
    assert (row["axis"], row["last"]) == ("step", 1023)
    assert [mean for _, mean in row["trend"]] == [start + 15.5 for start in range(0, 1024, 32)]
    assert re.search(r"▁.*▄.*█$", cli("report", log).out, re.M)
    assert cli("report", log, "--json", "--by", "time").json["stats"][0]["axis"] == "time"


def test_a_nan_shows_in_the_table_and_the_trend(cli, write, window):
    log = write(window("loss", [value], step) for step, value in enumerate([1, math.nan, 5]))
    assert re.search(r"^loss +2 +1 +3 .* ▁!█$", cli("report", log).out, re.M)


def test_labels_keep_series_apart_and_names_sort_as_people_count(cli, write, window):
    labelled = [window("x2", [n], 0, labels={"split": s}) for n, s in enumerate(["train", "eval"])]
    rows = cli("report", write([window("x10", [5], 0), *labelled]), "--json").json["stats"]
    found = [(row["name"], row["labels"].get("split"), row["mean"]) for row in rows]
    assert found == [("x2", "eval", 1), ("x2", "train", 0), ("x10", None, 5)]


def test_merged_and_local_windows_are_never_added(cli, write, window):
    merged = window("t", [1, 2, 3], 0, unit="s", rank=0, merged=True, slowest_rank=2)
    logs = [write([window("t", [r + 1], 0, unit="s", rank=r)], f"{r}.jsonl") for r in range(3)]
    write([merged], "0.jsonl")
    for count, from_merged in ((1, True), (2, True), (3, False)):
        [row] = cli("report", *logs[:count], "--json").json["stats"]
        assert (row["count"], row["sum"], row["slowest_rank"]) == (3, 6, 2)
        assert row["merged"] is from_merged
    assert "t (merged)" in cli("report", logs[0]).out


def test_local_windows_win_where_the_merge_went_without_a_rank(cli, write, window):
    events = [window("x", [1], 0, rank=0), window("x", [3], 0, rank=1)]
    events += [mon.Event("asyncmon.ranks.missing", data={"ranks": [1], "step": 0})]
    report = cli("report", write([*events, window("x", [1], 0, merged=True)]), "--json").json
    assert [(row["mean"], row["ranks"]) for row in report["stats"]] == [(2, [0, 1])]
    assert report["warnings"] == ["Merged stats lack some samples of these ranks: 1."]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--match", "train/*"], {"train/loss": 10}),
        (["-m", "eval/*", "-m", "train/loss"], {"train/loss": 10, "eval/loss": 10}),
        (["--steps", "3:5", "-m", "eval/*"], {"eval/loss": 3}),
        (["--steps", "8:"], {"train/loss": 2, "eval/loss": 2}),
        (["--steps", "4", "-m", "t*"], {"train/loss": 1}),
        (["--since", "2026-01-01T00:00:07Z", "-m", "t*"], {"train/loss": 3, "timed": 3}),
        (["--until", "2026-01-01 01:00:01+01:00", "-m", "timed"], {"timed": 2}),
    ],
)
def test_filters_choose_by_name_step_and_time(cli, write, window, args, expected):
    write(window(name, [1], step) for step in range(10) for name in ("train/loss", "eval/loss"))
    log = write(window("timed", [1], second=second) for second in range(10))
    counts = {r["name"]: r["count"] for r in cli("report", log, "--json", *args).json["stats"]}
    assert counts == expected


def test_a_time_may_be_an_age(cli, write):
    log = write([mon.Event("old", datetime(2001, 1, 1, tzinfo=UTC)), mon.Event("new")])
    assert cli("report", log, "--since", "2h", "--json").json["events"] == {"new": 1}
    assert "No event passes the filters" in cli("report", log, "-m", "neither").out


@pytest.mark.parametrize(("age", "count"), [("1.5s", 1), ("900ms", 0), ("1e300d", 1)])
def test_an_age_keeps_its_fraction(cli, write, monkeypatch, age, count):
    event = mon.Event("e")
    log = write([event])
    monkeypatch.setattr("time.time_ns", lambda: event.time_ns + 1_200_000_000)
    assert cli("report", log, "--since", age, "--json").json["count"] == count


@pytest.mark.parametrize(
    "args", ["--since=noon", "--until=90", "--steps=9:1", "--steps=1-5", "--since=1m --until=1h"]
)
def test_a_wrong_filter_gets_one_line(cli, args):
    assert args.partition("=")[0] in cli("report", "run.jsonl", *args.split()).error


def test_a_plain_structlog_log_has_its_numeric_fields_summarised(cli, tmp_path):
    chain = [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]
    with open("app.log", "w") as file:
        log = structlog.wrap_logger(structlog.PrintLogger(file), chain)
        for ms in (10, 20.5, math.nan, 10**400):
            log.info("request", ms=ms, db={"rows": 3}, ok=True, user_id=7, path="/", stat="x")
        log.info("ready")
    report = cli("report", "app.log", "--json").json
    found = {r["name"]: (r["count"], r["nonfinite"], r["mean"]) for r in report["fields"]}
    assert found == {"request.ms": (2, 2, 15.25), "request.db.rows": (4, 0, 3)}
    assert report["events"] == {"request": 4, "ready": 1}
    assert list(by_name(cli("report", "app.log", "--json", "-m", "*.ms").json["fields"])) == [
        "request.ms"
    ]


def test_lines_without_times_trend_in_their_order(cli):
    Path("app.log").write_text("".join(f'{{"event": "e", "n": {n}}}\n' for n in (3, 1, 2)))
    [row] = cli("report", "app.log", "--json").json["fields"]
    assert (row["axis"], [mean for _, mean in row["trend"]]) == ("line", [3, 1, 2])


def test_windows_that_went_through_structlog_stay_apart_too(cli, window):
    with open("app.log", "w") as file:
        chain = [structlog.processors.JSONRenderer()]
        sink = StructlogSink(structlog.wrap_logger(structlog.PrintLogger(file), chain))
        sink(window("x", [1], 0, rank=0))
        sink(window("x", [1, 3], 0, rank=0, merged=True))
        sink(window("x", [9], 0, labels={"a": "b"}))
    rows = cli("report", "app.log", "--json").json["fields"]
    found = [(row["name"], row["count"], row["mean"], row["merged"]) for row in rows]
    assert sorted(found) == [("x.mean", 1, 2, True), ("x.mean", 1, 9, False)]


def test_a_nan_that_went_through_structlog_still_shows(cli, window):
    with open("app.log", "w") as file:
        chain = [structlog.processors.JSONRenderer()]
        sink = StructlogSink(structlog.wrap_logger(structlog.PrintLogger(file), chain))
        for loss in (1.0, math.nan, -math.inf):
            sink(mon.Event("batch", data={"loss": loss}))
            sink(window("x", [loss], 0))
    rows = by_name(cli("report", "app.log", "--json").json["fields"])
    assert (rows["batch.loss"]["count"], rows["batch.loss"]["nonfinite"]) == (1, 2)
    assert (rows["x.mean"]["count"], rows["x.mean"]["nonfinite"]) == (1, 2)


def test_the_users_own_bench_events_are_ordinary_ones(cli, write):
    log = write(mon.Event(name, data={"ms": 3}) for name in ("bench.mine", "bench.latency"))
    assert re.findall(r"^bench\S+", cli("report", log).out, re.M) == ["bench.mine.ms", "bench.mine"]


def test_a_shortened_table_says_so_in_its_title(cli, write):
    text = cli("report", write(mon.Event(f"e{n}") for n in range(12))).out
    assert "Events (10 of 12)" in text
    assert len(re.findall(r"^e\d", text, re.M)) == 10


def test_thousands_have_commas_up_to_ten_million(cli, write, window):
    log = write(window(f"x{n}", [value], 0) for n, value in enumerate([999.9, 3072, 1295043, 2e7]))
    means = re.findall(r"^x\d +1 +(\S+)", cli("report", log).out, re.M)
    assert means == ["999.9", "3,072", "1,295,043", "2e7"]


def test_benchmarks_stalls_and_drops_come_from_the_librarys_own_events(cli, bus):
    def broken(event):
        raise OSError

    with bus.register_event_handler(JsonlSink("run.jsonl")):
        bench = ThroughputBenchmark(lambda: None, name="noop", bus=bus)
        bench.add_input()
        sweep(bench, num_calling_threads=[1, 2], num_iters=20)
        bus.emit("bench.start", run_id="killed", name="big")
        with manual_clock() as clock, watchdog(stall_after=5, bus=bus):
            for seconds in (6, 9):
                with bus.timer("rollout"):
                    clock.advance(seconds)
                clock.advance(1)
        with bus.register_event_handler(broken, match="ping"):
            bus.emit("ping")
            bus.emit("ping")
        assert bus.flush(60)
    report = cli("report", "run.jsonl", "--json").json
    runs = [(run["value"], run["status"], run["latency"]["count"]) for run in report["benchmarks"]]
    assert runs == [(1, "ok", 20), (2, "ok", 20), (None, "unfinished", 0)]
    [stall] = report["stalls"]
    assert [stall[k] for k in ("timer", "count", "unended", "longest")] == ["rollout", 2, 0, 9]
    assert "clock.advance(seconds)" in stall["latest"]["stack"]
    assert [(drop["dropped"], drop["failed"]) for drop in report["drops"]] == [(0, 2)]
    text = cli("report", "run.jsonl").out
    order = r"Stats.*Benchmarks.*noop callers=2.*Stalls.*test_report.py:\d+.*Drops.*broken"
    assert re.search(order, text, re.S)


@pytest.mark.parametrize("value", [None, "x", -1, math.nan, 10**400, [{}], {"a": []}, True])
def test_the_librarys_event_names_may_hold_anything(cli, write, value):
    pytest.importorskip("plotly")
    keys = "name status error latency warnings value parameter throughput timer file line age"
    keys += " duration stack labels handler count ranks stat merged step sweep_id question"
    keys += " num_calling_threads offered_rate"
    data = dict.fromkeys(keys.split(), value) | {"run_id": "r"}
    names = "bench.finish asyncmon.stall asyncmon.stall.end asyncmon.dropped asyncmon.ranks.missing"
    log = write(mon.Event(name, data=data) for name in [*names.split(), mon.STAT_EVENT])
    assert cli("report", log).code == 0
    assert cli("report", log, "--json", "--html", "page.html").json["count"] == 6


def test_markup_and_escape_codes_in_names_stay_text(cli, write, window, monkeypatch):
    name = "[/red]:smile:\x1b]0;x\x07\x9b2J\n\udc80"
    events = [window(name, [1], 0, labels={name: name}, unit=name), mon.Event(name, data={name: 1})]
    events.append(mon.Event("asyncmon.stall", data={"timer": name, "file": name, "line": 1}))
    events.append(mon.Event("bench.finish", data={"run_id": "r", "name": name, "status": name}))
    log = write(events, "[b]\x1b.jsonl")
    text = cli("report", log).out
    assert text.count(r"[/red]:smile:\x1b]0;x\x07\x9b2J\n\udc80") == 11
    assert not re.search("[\x1b\x07\x9b]", text + cli("report", log, "--json").out)
    assert r"\x1b[2J" in cli("report", "\x1b[2J").error


@pytest.mark.parametrize("columns", [60, 80])
def test_a_narrow_terminal_loses_columns_and_no_digits(cli, write, window, monkeypatch, columns):
    name = "a/very/long/name/" * 5
    log = write(window(name, [-1.234e-5] * 1000, step) for step in range(20))
    monkeypatch.setenv("COLUMNS", str(columns))
    text = cli("report", log).out
    assert max(map(len, text.splitlines())) <= columns
    assert "…" not in text
    assert re.search(r"20,000 +-1\.234e-5 ", text)


def test_names_without_end_are_capped_and_counted(cli, write, window):
    log = write(mon.Event(f"user {n} logged in") for n in range(2100))
    report = cli("report", write([window("loss", [1], 0)]), "--json").json
    assert (report["count"], len(report["events"]), len(report["stats"])) == (2101, 2000, 1)
    assert "left out 100 records" in report["warnings"][0]
    assert cli("report", log, "--json", "-m", "user 2099 *").json["count"] == 1


def test_memory_does_not_grow_with_the_log(cli, write, window):
    line = write([window("x", np.arange(1, 40), 123456)], "one.jsonl").read_text()

    def peak(count):
        Path("run.jsonl").write_text("".join(line.replace("123456", str(n)) for n in range(count)))
        tracemalloc.start()
        try:
            assert cli("report", "run.jsonl", "--json").json["count"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # the first report imports the command
    assert peak(30_000) < 1.3 * peak(10_000)


def test_the_stored_samples_open_and_the_json_keeps_its_form(cli, monkeypatch):
    monkeypatch.chdir(SAMPLES)
    now = cli("report", "events-v1.jsonl", "--json").json
    stored = json.loads(Path("report-v1.json").read_text())
    assert now.keys() >= stored.keys()
    assert now["version"] == stored["version"]
    for new, old in zip(now["stats"], stored["stats"], strict=True):
        for key, value in old.items():
            error = 0.0055 if key in ("p50", "p90", "p99") else 1e-9  # what quantiles promise
            assert new[key] == (pytest.approx(value, error) if isinstance(value, float) else value)


def test_a_field_keeps_its_order_among_events_with_other_keys(cli, write):
    rows = [{"n": 1}, {"m": 0, "n": 2}, {"n": "no number"}, {"n": 10**400}, {"n": 3}]
    events = [mon.Event("e", data=row) for row in rows]
    for event in events:
        event.time_ns = 10**18
    report = cli("report", "--json", write([*events, *events[:2]]), "--match", "e.n").json
    [field] = report["fields"]
    assert (report["count"], field["count"], field["nonfinite"], field["last"]) == (6, 5, 1, 2)
