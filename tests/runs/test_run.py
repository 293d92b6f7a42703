"""Loading a run, and what it then says."""

import gzip
import json
import math
import re
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import asyncmon as mon
from asyncmon import runs
from asyncmon._text.values import printable
from asyncmon.testing import manual_clock
from tests.runs.planted import DATA, FORWARD, STEP, Job, end, event, start, timer, window, write

SAMPLES = Path(__file__).parent.parent / "samples"


def by_name(run, **options):
    return {row["name"]: row for row in run.to_dict(**options)["stats"]}


def test_a_run_has_the_name_and_config_of_its_start_events(tmp_path):
    identity = {"name": "tiny", "config": {"model": {"width": 8}}}
    folder = Job(steps=5, ranks=2, identity=identity).run(tmp_path)
    for path in (folder, str(folder), sorted(folder.iterdir())):
        run = runs.load(path)
        assert (run.name, run.config, run.attempts) == ("tiny", identity["config"], 1)
        assert (run.status, run.warnings, run.summary("loss").count) == ("ok", [], 10)
    assert runs.load(folder / "1-1.jsonl").warnings == ["There are logs of only 1 of 2 ranks."]


@pytest.mark.parametrize(
    ("statuses", "worst"),
    [
        (["ok", "cancelled"], "cancelled"),
        (["cancelled", "terminated"], "terminated"),
        (["terminated", None], "unfinished"),
        ([None, "failed", "ok"], "failed"),
    ],
)
def test_the_status_is_the_worst_of_the_last_attempt(tmp_path, statuses, worst):
    write(tmp_path / "before.jsonl", [start(), end(1, status="failed")])
    for rank, status in enumerate(statuses):
        ending = [end(3, status=status)] if status else []
        write(tmp_path / f"{rank}.jsonl", [start(2, attempt=2, rank=rank), *ending])
    assert runs.load(tmp_path).status == worst


def test_a_summary_covers_the_labels_and_ranks_that_are_not_named(tmp_path):
    for rank in (0, 1):
        lines = [
            window("x", [10 * rank + n], 0, labels={"n": str(n), "split": "a"}) for n in (1, 2)
        ]
        lines += [window("x", [1, 11], 0, labels={"n": "1", "split": "a"}, merged=True)] * (
            not rank
        )
        write(tmp_path / f"{rank}.jsonl", [start(rank=rank), *lines, event("eval", accuracy=0.5)])
    run = runs.load(tmp_path)
    assert run.summary("x") == mon.Summary.of([1, 2, 11, 12])
    assert run.summary("x", labels={"n": 1}).sum == 12
    assert run.summary("x", rank=1).sum == 23
    assert run.summary("x", labels={"n": 2}, rank=0).sum == 2
    assert run.summary("eval.accuracy").count == 2
    with pytest.raises(KeyError, match=r"no stat 'eval\.acuracy'; it has eval\.accuracy"):
        run.summary("eval.acuracy")
    with pytest.raises(KeyError, match="its ranks 0 and 1"):
        run.summary("x", rank=2)


@pytest.mark.parametrize("scale", [1e-30, 0.01, 1, 1e30])
def test_many_stored_summaries_merge_to_the_summary_of_their_samples(tmp_path, scale):
    rng = np.random.default_rng(0)
    batches = [scale * rng.normal(0.2, 1, size).round(1) for size in rng.choice([2, 40, 3000], 60)]
    log = write(tmp_path / "log", (window("x", batch, n) for n, batch in enumerate(batches)))
    found, whole = runs.load(log).summary("x"), mon.Summary.of(np.concatenate(batches))
    assert (found.buckets, found.min, found.last) == (whole.buckets, whole.min, whole.last)
    assert (found.mean, found.stddev) == pytest.approx((whole.mean, whole.stddev), rel=1e-9, abs=0)


@pytest.mark.parametrize(
    "damage",
    [
        {"indexes": [0, 10**9]},
        {"indexes": [0, 10**30]},
        {"indexes": [0]},
        {"indexes": [0, None]},
        {"indexes": [0.5, 1]},
        {"weights": [3, -1]},
        {"weights": [1, 2]},
        {"weights": "11"},
    ],
    ids=str,
)
def test_a_window_with_damaged_buckets_is_named_and_left_out(tmp_path, damage):
    lines = [window("x", [1, 2], step) for step in range(600)]
    lines[7]["summary"]["positive"] |= damage
    run = runs.load(write(tmp_path / "log", lines))
    assert run.summary("x").count == 2 * 599
    [warning] = run.warnings
    assert f"Skipped 1 bad line, first {tmp_path / 'log'}:8: it is a damaged window" in warning


@pytest.mark.parametrize("batches", [[[1, 2], [5]], [[3], [4, 5]], [[5], [math.nan]]])
def test_the_last_sample_is_the_last_whatever_form_its_window_has(tmp_path, batches):
    log = write(tmp_path / "log", (window("x", batch, n) for n, batch in enumerate(batches)))
    assert runs.load(log).summary("x").last == 5


def resumed(tmp_path, names=("a.jsonl", "b.jsonl"), again=range(5, 10)):
    first = [window("loss", [100 if step >= 5 else 1], step) for step in range(10)]
    write(tmp_path / names[0], [start(), *first])
    second = [window("loss", [1], step, span=(20 + step, 21 + step)) for step in again]
    write(tmp_path / names[1], [start(20, attempt=2), *second, end(40, again[-1])])
    return runs.load(tmp_path)


@pytest.mark.parametrize(
    "names", [("a.jsonl", "b.jsonl"), ("b.jsonl", "a.jsonl"), ("a.jsonl",) * 2]
)
def test_where_attempts_repeat_a_step_the_later_counts(tmp_path, names):
    run = resumed(tmp_path, names)
    assert (run.summary("loss").count, run.summary("loss").mean) == (10, 1)
    assert (run.to_dict()["abandoned"], run.warnings) == (5, [])
    if pytest.importorskip("pandas"):
        frame = run.frame()
        assert (list(frame.step), list(frame.attempt)) == ([*range(10)], [1] * 5 + [2] * 5)


def test_the_steps_after_those_that_were_repeated_are_replaced_too(tmp_path):
    assert resumed(tmp_path, again=range(5, 8)).summary("loss").sum == 8


def test_a_check_at_step_0_before_resuming_discards_no_other_stat(tmp_path):
    resumed(tmp_path)
    write(tmp_path / "b.jsonl", [window("val/loss", [3], 0)])
    assert runs.load(tmp_path).summary("loss").count == 10


def test_without_run_events_repeated_steps_get_a_warning(tmp_path):
    steps = [0, 1, 2, 3, 2, 3]
    log = write(tmp_path / "a", (window("x", [1], s, span=(n, n + 1)) for n, s in enumerate(steps)))
    [warning] = runs.load(log).warnings
    assert "x goes back from step 3 to 2" in warning
    logs = [write(tmp_path / name, [window("x", [1], 0), window("x", [1], 1)]) for name in "bc"]
    [warning] = runs.load(logs).warnings
    assert "no run id or rank tells them apart" in warning


def test_the_frame_has_each_sample_in_one_row(tmp_path):
    pytest.importorskip("pandas")
    for rank in (0, 1):
        lines = [window("x", [rank, 3, math.nan], 7, labels={"split": "a", "step": "b"})]
        lines += [window("x", [0, 1, 3, 3], 7, labels=lines[0]["labels"], merged=True)] * (not rank)
        write(tmp_path / f"{rank}.jsonl", [start(rank=rank), *lines, window("y", [5])])
    frame = runs.load(tmp_path).frame()
    rows = frame[frame.stat == "x"]
    columns = ["step", "rank", "split", "label_step", "count", "nonfinite", "sum", "mean"]
    assert rows[columns].values.tolist() == [
        [7, 0, "a", "b", 2, 1, 3, 1.5],
        [7, 1, "a", "b", 2, 1, 4, 2],
    ]
    assert str(rows.time.iloc[0]) == "2026-01-01 00:00:08+00:00"
    assert frame[frame.stat == "y"].step.isna().tolist() == [True, True]
    assert runs.load(tmp_path / "0.jsonl").frame().query("stat == 'x'")["count"].tolist() == [4]


def test_without_pandas_the_frame_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="asyncmon's 'pandas' extra"):
        runs.load(write(tmp_path / "log", [start()])).frame()


def test_the_breakdown_is_a_tree_that_knows_what_ran_at_once(tmp_path):
    lines = [start()]
    for step in range(4):
        span = {"span": (10 * step, 10 * step + 10)}
        lines.append(timer("fetch", [6, 6, 6], step, inside=["request"], **span))
        lines.append(timer("request", [8], step, inside=[], children=6, **span))
        lines.append(timer("fetch", [1], step, **span))  # from a worker, so without a path
        lines.append(timer("part", [0.5], step, inside=["never ended"], **span))
    found = [
        tuple(vars(each).values()) for each in runs.load(write(tmp_path / "a", lines)).breakdown()
    ]
    assert found == [
        (("request",), 4, 32, 8, 0.8, 1),
        (("request", "fetch"), 12, 72, 72, 1.8, 3),
        (("fetch",), 4, 4, 4, 0.1, 1),
        (("never ended",), 0, 0, 0, 0, 1),
        (("never ended", "part"), 4, 2, 2, 0.05, 1),
    ]


def test_a_log_without_kinds_has_its_timers_told_by_their_columns(tmp_path):
    lines = [window("t", [2], 0, unit="s", p90=2.0), window("eta", [9], 0, unit="s", min=9.0)]
    run = runs.load(write(tmp_path / "log", lines))
    assert [(each.path, each.total, each.self_time) for each in run.breakdown()] == [(("t",), 2, 2)]


def test_a_gauge_weighs_each_value_by_how_long_it_was_held(tmp_path):
    lines = [window("g", [v], span=span, kind="gauge") for v, span in ((10, (0, 9)), (0, (9, 10)))]
    assert runs.load(write(tmp_path / "log", lines)).summary("g").mean == pytest.approx(9)


@pytest.mark.parametrize("marks", [{"kind": "counter"}, {"rate": 1.0}])
def test_a_rate_adds_up_over_ranks_and_shows_a_drop(tmp_path, marks):
    spans = [(0, 1), (1, 2), (2, 4), (4, 6)]
    for rank in (0, 1):
        lines = [window("tokens", [300], n, span=span, **marks) for n, span in enumerate(spans)]
        write(tmp_path / f"{rank}.jsonl", [start(rank=rank), *lines])
    row = by_name(runs.load(tmp_path))["tokens"]
    assert (row["rate"], [rate for _, rate in row["rate_trend"]]) == (400, [600, 600, 300, 300])


def test_of_merged_windows_the_slowest_is_the_rank_that_cost_most(tmp_path):
    def merged(step, rank, seconds):
        return timer("t", [1, 1, 1 + seconds], step, merged=True, slowest_rank=rank)

    lines = [merged(n, 1, 6.5) if n < 2 else merged(n, 2, 0.05) for n in range(22)]
    assert by_name(runs.load(write(tmp_path / "log", lines)))["t"]["slowest_rank"] == 1


def test_two_runs_are_never_loaded_as_one(tmp_path):
    for name in "ab":
        write(tmp_path / "both.jsonl", [start(run_id=name), window("x", [ord(name)], 0)])
    with pytest.raises(ValueError, match=r"2 runs \('a' in .*; 'b' in"):
        runs.load(tmp_path)
    with runs.RunReader(tmp_path) as reader:
        assert list(reader.read())[-1] == 1
        assert [run.summary("x").sum for run in reader.runs()] == [97, 98]


def test_what_else_lies_in_a_runs_folder_changes_no_figure(tmp_path):
    Job(steps=5).run(tmp_path)
    shutil.copy(tmp_path / "1-0.jsonl", tmp_path / "copy.jsonl")
    write(tmp_path / "metrics.jsonl", [window("loss", [99], 0)])
    write(tmp_path / "prompts.jsonl", [{"text": "Hello"}])
    (tmp_path / "model.pt").write_bytes(b"\0")
    run = runs.load(tmp_path)
    assert run.summary("loss").count == 5
    told = " ".join(run.warnings)
    assert all(name in told for name in ("copy.jsonl", "metrics.jsonl", "prompts.jsonl"))


def test_a_folders_logs_may_be_rotated_and_gzipped(tmp_path):
    write(tmp_path / "a.jsonl.000001", [start(rank=0), window("x", [1], 0)])
    write(tmp_path / "a.jsonl.000002", [window("x", [2], 1), end(2)])
    other = write(tmp_path / "b", [start(rank=1), window("x", [4], 0), end(2)])
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(other.read_bytes()))
    run = runs.load(tmp_path)
    assert (run.status, run.summary("x", rank=0).sum, run.summary("x").sum) == ("ok", 3, 7)


def test_a_growing_folder_is_followed_through_a_resume_and_a_deletion(tmp_path):
    def look():
        list(reader.read(growing=True))
        [run] = reader.runs()
        return run.status, sum(row["sum"] for row in run.to_dict()["stats"])

    with runs.RunReader(tmp_path) as reader:
        assert look() == ("unknown", 0)
        write(tmp_path / "a.jsonl", [start(), window("x", [1], 0), window("x", [100], 1)])
        assert look() == ("unfinished", 101)
        write(tmp_path / "b.jsonl", [start(5, attempt=2), window("x", [2], 1)])
        assert look() == ("unfinished", 3)
        (tmp_path / "a.jsonl").unlink()
        write(tmp_path / "b.jsonl", [window("x", [4], 2), end(9, 2)])
        assert look() == ("ok", 7)


@pytest.mark.parametrize(
    "value", [None, "x", -1, math.nan, 10**400, [{}], {"a": []}, True], ids=type
)
def test_run_events_may_hold_anything(tmp_path, value):
    keys = [
        "name",
        "attempt",
        "config",
        "host",
        "pid",
        "rank",
        "world_size",
        "status",
        "error",
        "file",
        "line",
        "signal",
        "program",
        "clock_shift_ns",
    ]
    fields = dict.fromkeys(keys, value)
    run = runs.load(write(tmp_path / "log", [start() | fields, window("x", [1]), end(1) | fields]))
    assert json.loads(json.dumps(run.to_dict(charts=True), allow_nan=False))["count"] == 3
    assert run.status == "failed"
    assert run.name in str(run)


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        runs.load(tmp_path / "nothing")
    with pytest.raises(ValueError, match=r"is a folder with no \*\.jsonl"):
        runs.load(tmp_path)
    with pytest.raises(TypeError, match="a folder, a log or a list of logs, not 3"):
        runs.load(3)


def test_it_prints_its_ending_findings_and_tree_with_names_as_text(tmp_path):
    name = "<b>\x1b[2J\u202e"
    job = Job(40, extra=lambda part, *_: 0.1 * (part == DATA), identity={"name": name})
    run = runs.load(job.run(tmp_path))
    headline, _, _, finding, _, _, first, second, *_ = str(run).splitlines()
    assert headline == r"<b>\x1b[2J\u202e: ok, up to step 39"
    assert finding.startswith("input_bound: train/data takes 5")
    assert (first[:11], second[:13]) == (f"{STEP} ", f"  {DATA} ")
    assert r"<p><b>&lt;b&gt;\x1b[2J\u202e: ok" in run._repr_html_()
    assert f">  {FORWARD}</td>" in run._repr_html_()


def test_it_prints_the_main_figures_of_what_is_no_timer(tmp_path):
    run = runs.load(Job(5).run(tmp_path))
    heading, *rows = str(run).split("\n\n")[-1].splitlines()
    assert heading.split() == ["Stats", "count", "mean", "min", "max", "last", "rate"]
    assert [row.split()[0] for row in rows] == ["loss", "train/tokens"]


def test_loading_and_printing_need_no_extra(tmp_path, run_python):
    Job(steps=5).run(tmp_path / "run")
    run_python(
        """
        import sys
        from asyncmon import runs

        assert "train/step" in str(runs.load("run"))
        assert not {"rich", "typer", "pandas", "plotly", "torch", "structlog"} & set(sys.modules)
        """
    )


def test_memory_grows_with_the_series_and_not_with_the_log(tmp_path):
    line = json.dumps(timer("t", [1, 2, 3], 123456, inside=[])) + "\n"

    def peak(count):
        for rank in range(3):
            steps = "".join(line.replace("123456", str(step)) for step in range(count))
            (tmp_path / f"{rank}.jsonl").write_text(json.dumps(start(rank=rank)) + "\n" + steps)
        tracemalloc.start()
        try:
            assert runs.load(tmp_path).breakdown()[0].count == 9 * count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # the first load fills caches
    assert peak(7500) < 1.2 * peak(2500)


def test_the_time_before_a_run_began_counts_in_no_rate_or_share(tmp_path):
    with manual_clock() as clock:
        clock.advance(6)  # as for imports, while the first window is already open
        with mon.track(tmp_path, resource_interval=None, stall_after=None, blocked_after=None):
            for step in range(30):
                with mon.timer(STEP):
                    clock.advance(0.1)
                mon.counter("first/tokens").inc(100)
                mon.step(step)
    run = runs.load(tmp_path)
    assert by_name(run)["first/tokens"]["rate"] == pytest.approx(1000)
    assert run.breakdown()[0].share == pytest.approx(1)


def test_a_block_that_is_longer_than_its_window_takes_no_more_than_all_the_time(tmp_path):
    lines = [start(), timer(STEP, [200], 0, span=(190, 200)), timer(STEP, [10], 1, span=(200, 210))]
    [row] = runs.load(write(tmp_path / "log", lines)).breakdown()
    assert (row.share, row.concurrency) == pytest.approx((1, 1))


def test_no_block_begins_before_the_start_up_is_over(tmp_path):
    late = timer(STEP, [12], span=(1, 6))  # after a suspension, in a window that had ended
    lines = [start(), late, end(13, duration=13, start_up=1)]
    [row] = runs.load(write(tmp_path / "log", lines)).breakdown()
    assert row.share == pytest.approx(1)


@pytest.mark.parametrize("windows", [[(5, (2, 15))], [(3, (2, 12)), (2, (12, 15))]])
def test_long_steps_take_no_more_than_all_the_time(tmp_path, windows):
    lines = [timer(STEP, [3] * count, span=span) for count, span in windows]
    run = runs.load(write(tmp_path / "log", [start(), *lines]))
    [row] = run.breakdown()
    assert (row.share, row.concurrency) == pytest.approx((1, 1))
    assert by_name(run)[STEP]["rate"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(("name", "count"), [("call", 2), ("call", 8), (STEP, 8)])
def test_blocks_at_once_are_not_taken_for_steps_in_turn(tmp_path, name, count):
    lines = [start(), timer(name, [2] * count, span=(10, 12.5))]
    run = runs.load(write(tmp_path / "log", lines))
    assert by_name(run)[name]["rate"] == pytest.approx(count / 2.5)


def test_a_last_window_of_no_length_is_no_spike_in_the_rate(tmp_path):
    spans = [((0, 10), 1000), ((10, 20), 1000), ((20, 20.00001), 10)]
    lines = [window("n", [n], i, span=span, kind="counter") for i, (span, n) in enumerate(spans)]
    trend = by_name(runs.load(write(tmp_path / "log", lines)))["n"]["rate_trend"]
    assert [rate for _, rate in trend] == pytest.approx([100, 100, 101], rel=1e-3)


def test_a_window_of_an_unknown_kind_is_told_of(tmp_path):
    lines = [timer(STEP, [1], 0), timer(STEP, [1], 1) | {"kind": "Timer"}]
    [warning] = runs.load(write(tmp_path / "log", lines)).warnings
    assert "'Timer'" in warning


def test_any_text_for_a_terminal_spells_out_the_marks_that_reorder_it():
    assert printable("a\u202eb\u2066") == runs.format_value("a\u202eb\u2066") == r"a\u202eb\u2066"


def test_a_released_log_opens_and_says_less():
    run = runs.load(SAMPLES / "events-v1.jsonl")
    assert (run.name, run.status, run.attempts, run.config) == ("events-v1.jsonl", "unknown", 0, {})
    assert [(each.code, each.stat) for each in run.findings] == [("nonfinite", "load")]
    assert run.summary("reward").mean == 2


def test_the_stored_run_opens_whole_and_its_json_keeps_its_keys():
    run = runs.load(SAMPLES / "run-v1")
    assert (run.name, run.status, run.attempts) == ("sample", "failed", 2)
    assert run.config == {"optimizer": {"lr": 0.1}}
    assert run.summary("loss").buckets == mon.Summary.of([100, 100, 1, 1, 1]).buckets
    assert [(each.path[-1], each.total, each.self_time) for each in run.breakdown()] == [
        (STEP, 3.75, 0),
        (FORWARD, 2.5, 2.5),
        (DATA, 1.25, 1.25),
    ]
    assert [(each.code, each.stat) for each in run.findings] == [
        ("failed", None),
        ("errors", FORWARD),
    ]
    now, stored = run.to_dict(), json.loads((SAMPLES / "report-v1-run.json").read_text())
    assert now.keys() >= stored.keys()
    for key in ("stats", "findings", "breakdown"):
        assert now[key][0].keys() >= stored[key][0].keys()


@pytest.mark.skipif(sys.platform == "win32", reason="it needs SIGKILL")
def test_a_real_job_that_is_killed_and_resumed(run_python, tmp_path):
    source = """
        import os, signal, sys
        import asyncmon as mon
        from asyncmon.testing import manual_clock

        first, last, loss = map(int, sys.argv[1:])
        with manual_clock() as clock, mon.track("run", window_size="step"):
            for step in range(first, last):
                with mon.timer("train/step"):
                    with mon.timer("train/data"):
                        clock.advance(0.3)
                    clock.advance(0.1)
                mon.record_many({"loss": loss}, step=step)
            if not first:
                assert mon.flush(60)
                os.kill(os.getpid(), signal.SIGKILL)
    """
    run_python(source, "0", "20", "100", check=False)
    killed = runs.load(tmp_path / "run")
    assert [each.code for each in killed.findings] == ["unfinished", "input_bound"]
    assert "after step 19" in killed.findings[0].message
    assert "75% of each step" in killed.findings[1].message
    run_python(source, "10", "30", "1")
    run = runs.load(tmp_path / "run")
    assert (run.status, run.attempts, run.summary("loss").sum) == ("ok", 2, 10 * 100 + 20)
    assert [each.self_time for each in run.breakdown()] == pytest.approx([3, 9])


def test_printing_keeps_the_numbers_of_a_config_event(tmp_path):
    log = write(tmp_path / "log.jsonl", [event("config", lr=0.125), event("tick", 1, loss=2.0)])
    assert re.search(r"config\.lr .* 0\.125", str(runs.load(log)))
