"""`report` and `compare` on the folders of tracked runs."""

import json
import re
from pathlib import Path

import pytest

from tests.runs import planted
from tests.runs.planted import DATA, FORWARD, Job

SAMPLES = Path(__file__).parent.parent / "samples"


def job(name, extra=0.0, **options):
    identity = {"run_id": name, "config": {"seed": 1234567, "loader": {"wait": extra}}}
    slower = lambda part, *_: extra * (part == DATA)  # noqa: E731
    return Job(60, extra=slower, identity=identity, **options).run(name, seed=ord(name))


def test_a_report_opens_with_the_ending_then_findings_the_tree_and_the_stats(cli):
    job("a", 0.1, ranks=2, ending=lambda rank: None if rank else {})
    text = cli("report", "a").out
    assert text.startswith("a: unfinished after step 59 on rank 1\n")
    order = [
        "^unfinished: Rank 1 left no end event",
        "^input_bound: train/data takes 5",
        "^Time +total +share +self +at once +count$",
        r"^train/step +[\d.]+ s +100% .* 1\.0 +120$",
        r"^  train/data +[\d.]+ s +\d\d% ",
        r"^train/tokens +120 .* 491,520 +[\d,]+/s ",
        "^seed +1234567 *$",
    ]
    assert re.search(".*".join(order), text, re.M | re.S)
    assert "asyncmon.run" not in text


def test_labels_and_ranks_roll_up_until_they_are_asked_for(cli):
    job("a", ranks=2, actors=(0.02, 0.02))

    def rows(*args):
        stats = cli("report", "a", "-m", "rollout", *args).out.partition("\nStats")[2]
        return re.findall(r"^rollout (\{.*\}|\(.*\))", stats, re.M)

    assert rows() == ["(4 series)"]
    assert rows("--group-by", "actor") == ["{actor=0}", "{actor=1}"]
    assert rows("-g", "actor,rank")[1:3] == ["{actor=0, rank=1}", "{actor=1, rank=0}"]
    assert "--group-by acter splits nothing" in cli("report", "a", "-g", "acter").out
    stats = cli("report", "a", "--json", "-m", "loss", "-g", "rank").json["stats"]
    assert [(row["labels"], row["count"]) for row in stats] == [({"rank": r}, 60) for r in "01"]


def test_runs_of_different_ids_stand_side_by_side(cli):
    job("a"), job("b", 0.1)
    text = cli("report", "a/1-0.jsonl", "b").out
    assert re.search(r"^loss +a +60 .*\nloss +b +60 ", text, re.M)
    assert re.search(
        r"^Config differences +a +b *\n.*\nloader\.wait +0\.0 +0\.1 *\n?\Z", text, re.M
    )
    report = cli("report", ".", "--json").json
    assert report.keys() >= json.loads((SAMPLES / "report-v1.json").read_text()).keys()
    assert [row["run"] for row in report["stats"] if row["name"] == "loss"] == ["a", "b"]
    assert [len(run["findings"]) for run in report["runs"]] == [0, 1]


def test_a_lone_config_event_is_shown_as_config(cli):
    planted.write(Path("log"), [planted.event("config", lr=3e-4, batch=32)])
    text = cli("report", "log").out
    assert re.findall(r"^config\.(\w+) +(\S+) *$", text, re.M) == [
        ("lr", "0.0003"),
        ("batch", "32"),
    ]
    assert "Fields" not in text


@pytest.mark.parametrize("key", ["step", "global_step"])
@pytest.mark.parametrize("kind", [int, float])
def test_a_trainers_own_log_has_a_step_axis(cli, key, kind):
    planted.write(Path("log"), [{key: kind(n), "loss": 1 / (n + 1)} for n in (0, 1)])
    [row] = cli("report", "log", "--json").json["fields"]
    assert (row["name"], row["axis"], row["trend"]) == ("log.loss", "step", [[0, 1], [1, 0.5]])


def test_a_step_that_became_a_float_is_still_a_step(cli):
    planted.write(Path("log"), [planted.window("x", [5], 1.0), planted.event("e", 0, 2.0, n=3)])
    report = cli("report", "log", "--json").json
    assert [row["trend"] for row in report["stats"] + report["fields"]] == [[[1, 5]], [[2, 3]]]


def test_text_that_would_reorder_a_table_is_spelled_out(cli):
    planted.write(Path("log"), [planted.window("a\u202eb\u2066", [1], 0)])
    assert "\na\\u202eb\\u2066 " in cli("report", "log").out


def test_a_version_in_quotes_is_named_as_such(cli):
    Path("log").write_text('{"asyncmon":"1","event":"e","time_ns":1}\n')
    assert "holds the str '1', not a version number" in cli("report", "log").error


def test_a_saved_sweep_is_reported(cli):
    assert cli("report", SAMPLES / "bench-v1-sweep.json").code == 0


def test_a_saved_result_beside_a_log_is_refused(cli):
    planted.write(Path("log"), [planted.event("e")])
    assert "without the logs" in cli("report", SAMPLES / "bench-v1-sweep.json", "log").error


def test_a_saved_result_that_does_not_tell_its_machine_is_reported(cli):
    stored = json.loads((SAMPLES / "bench-v1-run.json").read_text())
    Path("bare.json").write_text(json.dumps(stored | {"environment": {}}))
    assert cli("report", "bare.json").out.startswith("model: 36.82 calls a second\n")


def test_compare_gates_on_step_time_and_names_the_timer(cli):
    job("a"), job("b", 0.03), job("c")
    slower = cli("compare", "a", "b/1-0.jsonl", "--fail-over", "5%")
    assert (slower.code, "train/data accounts for" in slower.out) == (1, True)
    assert "over 5% slower" in slower.err
    assert cli("compare", "a", "b", "--fail-over", "50%").code == 0
    assert cli("compare", "b", "a", "--fail-over", "5%").code == 0
    assert cli("compare", "a", "b").code == 0
    alike = cli("compare", "a", "c", "--fail-over", "0.1%", "--json")
    assert (alike.json["verdict"], "does not rule out" in alike.err) == ("inconclusive", True)
    assert FORWARD in alike.json["timers"]


def test_a_run_that_failed_passes_no_gate(cli):
    job("a"), job("b", ending=lambda rank: {"status": "failed"})
    done = cli("compare", "a", "b", "--fail-over", "50%")
    assert (done.code, done.err) == (1, "asyncmon: NEW failed, so its speed proves nothing\n")
    job("c", ending=lambda rank: None)
    killed = cli("compare", "a", "c", "--fail-over", "50%")
    assert (killed.code, "NEW was killed" in killed.err) == (1, True)


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ({"seconds": 1.0, "steps": range(25), "attempt": 2}, "over 5% slower"),
        ({"seconds": lambda step: 20 if step in (40, 80) else 0.1}, "NEW took 447% longer"),
        ({"seconds": 0.1, "status": "terminated"}, "NEW was terminated"),
        ({"seconds": 0.1, "status": "cancelled"}, "NEW was cancelled"),
        ({"seconds": 0.08, "batch": 16}, "NEW's throughput fell"),
    ],
)
def test_the_gate_fails_what_is_slower_or_proves_nothing(cli, new, reason):
    planted.paced("old", 0.1)
    if "attempt" in new:
        planted.paced("new", 0.1)
    planted.paced("new", **new)
    done = cli("compare", "old", "new", "--fail-over", "5%")
    assert (done.code, reason in done.err) == (1, True)


def test_one_hiccup_fails_no_gate(cli):
    planted.paced("old", 0.1)
    planted.paced("new", lambda step: 0.9 if step == 40 else 0.1)
    done = cli("compare", "old", "new", "--fail-over", "5%")
    assert (done.code, "does not rule out 5%" in done.err) == (0, True)


def test_an_earlier_attempt_is_shown_on_request(cli):
    planted.paced("a", 0.1)
    planted.paced("a", 0.2, steps=range(40), attempt=2)
    assert "replaces all of attempt 1. --attempt 1" in " ".join(cli("report", "a").out.split())
    assert cli("report", "a", "--attempt", "1").out.startswith("r: ok, up to step 99, in attempt 1")
    assert "there is no attempt 3 in a, only 1 and 2" in cli("report", "a", "--attempt", "3").error


def test_runs_that_share_a_folder_stay_apart_and_say_where_each_is(cli):
    for loss, run_id in enumerate(["a" * 32, "b" * 32]):
        lines = [planted.start(run_id=run_id, name="x"), planted.window("loss", [loss], 0)]
        planted.write(Path("x", f"{loss}.jsonl"), lines)
    report = cli("report", "x", "--json").json
    means = {row["run"]: row["mean"] for row in report["stats"]}
    assert means == {"x (aaaaaaaa)": 0, "x (bbbbbbbb)": 1}
    first, second = (str(Path("x", name)) for name in ("0.jsonl", "1.jsonl"))
    assert [run["logs"] for run in report["runs"]] == [[first], [second]]
    assert "To see it alone: asyncmon report" in report["warnings"][1]
    assert f"'x' in {second}): name the logs of one" in cli("compare", "x", "x").error


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["a", "nothing"], "nothing: No such file"),
        (["a", "model.py:net"], "a is a run and model.py:net a benchmark"),
        (["a", SAMPLES / "bench-v1-repeats.json"], "compare two of one kind"),
        (["a", "a", "--repeats", "3"], "--repeats is for benchmarks"),
        (["a", "a", "--fail-over", "5"], "write it with the sign"),
    ],
)
def test_what_compare_cannot_do_gets_one_line(cli, args, words):
    job("a")
    assert words in cli("compare", *args).error
