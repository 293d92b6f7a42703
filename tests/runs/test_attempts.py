"""A later attempt replaces what earlier ones did from its first step on. No step counts twice."""

import contextlib
import math
import tracemalloc

import pytest

import asyncmon as mon
from asyncmon import runs
from asyncmon._log.reader import parse_lines
from asyncmon._log.windows import WindowLine
from asyncmon.runs._read import router
from asyncmon.runs._read.trail import Trail
from asyncmon.sinks import JsonlSink, read_events
from asyncmon.testing import manual_clock
from tests.runs.planted import DATA, STEP, Job, end, event, start, timer, window, write

QUIET = {"stall_after": None, "blocked_after": None, "resource_interval": None}
WINDOW_SIZES = ["step", None]


@contextlib.contextmanager
def attempt(folder, window_size="step"):
    """It gives a function that trains, at 100 steps to a default window."""

    def train(steps, loss=1.0):
        for step in steps:
            with mon.timer(STEP):
                clock.advance(0.1)
            mon.record_many({"loss": loss}, step=step)

    with manual_clock() as clock, mon.track(folder, window_size=window_size, **QUIET):
        clock.advance(0.05)  # so that no step ends on a window's edge
        yield train


def train(folder, steps, loss=1.0, window_size="step"):
    with attempt(folder, window_size) as go:
        go(steps, loss)
    return runs.load(folder)


def plant(folder, number, lines):
    return write(folder / f"{number}.jsonl", [start(1000 * number, attempt=number), *lines])


def losses(steps, value=1, name="loss"):
    return [window(name, [value], step) for step in steps]


@pytest.mark.parametrize("window_size", WINDOW_SIZES)
@pytest.mark.parametrize("steps", [40, 300])
def test_one_that_begins_again_replaces_the_whole_and_says_so(tmp_path, window_size, steps):
    with attempt(tmp_path, window_size) as go:
        mon.record("only/before", 1)
        mon.emit("hello")
        go(range(95), 1)
    run = train(tmp_path, range(steps), 9, window_size)
    assert (run.summary("loss").count, run.summary("loss").mean) == (steps, 9)
    report = run.to_dict()
    assert [row["name"] for row in report["stats"]] == ["loss", STEP]
    assert (report["first_step"], "hello" in report["events"]) == (0, False)
    [line] = run.warnings
    assert line.startswith("Attempt 2 began again at step 0, so it replaces all of attempt 1.")


def test_an_earlier_attempt_can_be_loaded_as_it_was(tmp_path):
    with contextlib.suppress(MemoryError), attempt(tmp_path) as go:
        go(range(100), 1)
        raise MemoryError
    train(tmp_path, range(50, 60), 9)
    first, second = (runs.load(tmp_path, attempt=number) for number in (1, 2))
    assert (first.summary("loss").sum, first.status, first.attempts) == (100, "failed", 2)
    assert (second.summary("loss").sum, second.status, second.warnings) == (90, "ok", [])
    assert "in attempt 1 of 2" in str(first)
    assert len(first.logs) == 1


def test_an_attempt_that_is_not_there_is_refused(tmp_path):
    for number in (1, 2):
        plant(tmp_path, number, losses(range(3)))
    with pytest.raises(ValueError, match=r"there is no attempt 3 in .*, only 1 and 2"):
        runs.load(tmp_path, attempt=3)
    with pytest.raises(ValueError, match="attempt"):
        runs.load(tmp_path, attempt=0)
    with pytest.raises(ValueError, match="as track did not write it"):
        runs.load(write(tmp_path / "plain", losses([0])), attempt=1)


def test_a_rollback_takes_the_abandoned_steps_findings_and_curves_with_it(tmp_path):
    stall = {"timer": DATA, "age": 61.0, "file": "a.py"}
    lines = [event("asyncmon.stall", 1, 48, line=1, **stall)]
    lines += [event("asyncmon.stall.end", 2, 70, line=1, **stall)]
    lines += [event("asyncmon.stall", 3, 49, line=2, **stall)]
    lines += [event("asyncmon.stall.end", 4, 49, line=2, **stall)]
    lines += losses(range(80)) + losses(range(80, 100), math.nan)
    lines += [timer("db", [1], 90, errors={"OSError": 1}), event("eval", 5, 90, score=1)]
    plant(tmp_path, 1, [event("eval", 0, 40, score=2), *lines, end(9, 99)])
    plant(tmp_path, 2, [*losses(range(50, 61)), end(2100, 60)])
    run = runs.load(tmp_path)
    [stalled] = run.findings
    assert ("a.py:1" in stalled.message, "never ended" in stalled.message) == (True, False)
    report = run.to_dict()
    assert ([row["name"] for row in report["stats"]], report["last_step"]) == (["loss"], 60)
    assert (run.summary("loss").count, run.summary("eval.score").sum) == (61, 2)
    assert "nonfinite" in [finding.code for finding in runs.load(tmp_path, attempt=1).findings]


@pytest.mark.parametrize("only", [{"steps": (70, 99)}, {"match": "late"}, {"until_ns": 2 * 10**18}])
def test_a_filter_brings_no_replaced_step_back(tmp_path, only):
    plant(tmp_path, 1, losses(range(100)) + losses([80], name="late"))
    plant(tmp_path, 2, losses(range(50, 61)))
    with runs.RunReader(tmp_path, **only) as reader:
        list(reader.read())
        [run] = reader.runs()
    assert (run.to_dict()["last_step"] or 0) <= 60


def test_a_window_of_time_that_straddles_the_resume_is_left_out_and_counted(tmp_path):
    train(tmp_path, range(150), 1, None)
    run = train(tmp_path, range(120, 300), 1, None)
    [line] = run.warnings
    assert line.startswith("Left out of attempt 1: 21 steps, from 99 to 119,")
    assert run.summary("loss").count == run.summary(STEP).count == 300 - 21


@pytest.mark.parametrize("window_size", WINDOW_SIZES)
def test_one_that_goes_on_where_the_last_ended_loses_nothing(tmp_path, window_size):
    with attempt(tmp_path, window_size) as go:
        go(range(150))
        mon.record("final/score", 1)
    with attempt(tmp_path, window_size) as go:
        mon.record_many({"check": 1}, step=0)
        go(range(150, 300))
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.summary("final/score").count) == (300, 1)
    assert run.warnings == []


def test_a_check_at_step_0_is_not_where_an_open_window_of_time_begins(tmp_path):
    train(tmp_path, range(150), window_size=None)
    with attempt(tmp_path, None) as go:
        mon.record_many({"loss": 1}, step=0)
        go(range(150, 300))
    assert runs.load(tmp_path).summary(STEP).count == 300


def test_the_step_in_which_an_attempt_died_counts_once(tmp_path):
    with contextlib.suppress(FloatingPointError), attempt(tmp_path) as go:
        go(range(50))
        with mon.timer(STEP):
            mon.record_many({"loss": math.nan})
            raise FloatingPointError
    run = train(tmp_path, range(50, 60))
    assert (run.summary(STEP).count, run.findings) == (60, [])


@pytest.mark.parametrize("name", ["test/score", "val/loss"])
def test_a_later_evaluation_replaces_none_of_the_training(tmp_path, name):
    memory = losses(range(100), name="process/memory")
    plant(tmp_path, 1, losses(range(100)) + losses([0, 50, 99], name="val/loss") + memory)
    plant(tmp_path, 2, losses([0], 5, name) + memory)
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.summary("val/loss").count, run.warnings) == (100, 3, [])
    assert run.summary(name).max == 5


@pytest.mark.parametrize("step", [0, 6])
def test_an_evaluation_that_was_logged_at_every_step_replaces_no_training(tmp_path, step):
    plant(tmp_path, 1, losses(range(20)) + losses(range(20), name="val/loss"))
    plant(tmp_path, 2, losses([step], 5, "val/loss"))
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.summary("val/loss").sum) == (20, 19 + 5)


def test_a_score_in_each_window_of_time_is_still_logged_only_now_and_then(tmp_path):
    with attempt(tmp_path, None) as go:
        for last in range(99, 500, 100):
            go(range(last - 99, last + 1))
            mon.record_many({"score": 1}, step=last)
    with attempt(tmp_path, None):
        mon.record_many({"score": 1}, step=0)
    assert runs.load(tmp_path).summary("loss").count == 500


@pytest.mark.parametrize("kind", ["gauge", "timer"])
def test_an_evaluation_may_have_the_trainings_gauge_or_timer(tmp_path, kind):
    shared = [window("shared", [1], step, kind=kind) for step in range(20)]
    plant(tmp_path, 1, losses(range(20)) + shared)
    plant(tmp_path, 2, losses(range(5), name="score") + shared[:5])
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.summary("shared").count) == (20, 25)


def test_a_count_of_its_own_that_starts_anew_is_no_new_beginning(tmp_path):
    for number, steps in enumerate([range(100), range(100, 200)], 1):
        plant(tmp_path, number, losses(steps) + losses(range(100), name="reward"))
    assert runs.load(tmp_path).summary("loss").count == 200


@pytest.mark.parametrize("name", ["test/acc", "accuracy"])
@pytest.mark.parametrize("steps", [(40, 100), (100, 40)])
def test_an_evaluation_is_replaced_with_the_training_that_it_followed(tmp_path, name, steps):
    for count in steps:
        train(tmp_path, range(count))
        with attempt(tmp_path):
            mon.record_many({name: count}, step=count - 1)
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.summary(name).sum) == (steps[1], steps[1])
    assert f"ok, up to step {steps[1] - 1}, then evaluated, after 4 attempts" in str(run)


def test_a_long_evaluation_hides_nothing_from_a_comparison(tmp_path):
    for name, seconds in (("old", 0.1), ("new", 1.0)):
        lines = [timer(STEP, [seconds], step) for step in range(60)]
        ending = end(9, 59, status="cancelled" if name == "new" else "ok")
        write(tmp_path / name / "1.jsonl", [start(config={"dt": seconds}), *lines, ending])
        plant(tmp_path / name, 2, [*losses(range(50), name="accuracy"), end(2100, 49)])
    found = runs.compare(tmp_path / "old", tmp_path / "new")
    assert (found.ratio, found.config) == (pytest.approx(10), {"dt": (0.1, 1.0)})
    assert found.warnings == [
        "The status of r is cancelled.",
        *["Of r, this is attempt 1: no later one seems to train."] * 2,
    ]


def test_steps_whose_window_a_kill_took_are_told_of(tmp_path):
    plant(tmp_path, 1, losses(range(88)))
    plant(tmp_path, 2, losses(range(95, 100)))
    [line] = runs.load(tmp_path).warnings
    assert line.startswith("Left out of attempt 1: 7 steps, from 88 to 94,")


def test_steps_that_are_logged_now_and_then_leave_no_gap(tmp_path):
    plant(tmp_path, 1, losses(range(9, 100, 10)))
    plant(tmp_path, 2, losses(range(59, 100, 10)))
    assert runs.load(tmp_path).warnings == []


def test_a_timer_of_every_step_tells_more_than_a_rare_stat(tmp_path):
    for number, steps in enumerate([range(700), range(400, 1200)], 1):
        lines = [timer("batch", [1], step) for step in steps]
        plant(tmp_path, number, lines + losses(step for step in steps if step % 500 == 499))
    run = runs.load(tmp_path)
    assert (run.summary("batch").count, run.summary("loss").count) == (1200, 2)


def test_steps_that_begin_again_outweigh_a_loss_that_begins_later(tmp_path):
    for number, learning_starts in enumerate([10, 40], 1):
        lines = [timer(STEP, [1], step) for step in range(100)]
        plant(tmp_path, number, lines + losses(range(learning_starts, 100), number))
    assert runs.load(tmp_path).summary("loss").sum == 60 * 2


def test_a_first_episode_that_is_longer_than_before_makes_no_resume(tmp_path):
    for number, first in enumerate([3, 7], 1):
        plant(
            tmp_path, number, losses(range(10, 300, 10)) + losses(range(first, 300, 10), name="r")
        )
    assert "began again" in runs.load(tmp_path).warnings[0]


def test_an_evaluation_that_shares_the_only_dense_timer_replaces_nothing(tmp_path):
    waits = [timer(DATA, [1], step) for step in range(300)]
    plant(tmp_path, 1, waits + losses(range(0, 300, 10)))
    plant(tmp_path, 2, waits[:50] + losses(range(50), name="val/acc"))
    assert runs.load(tmp_path).summary("loss").count == 30


@pytest.mark.parametrize("resumed_at", [5, 200])
def test_the_trainings_step_timer_says_where_it_resumed(tmp_path, resumed_at):
    for number, steps in enumerate([range(300), range(resumed_at, 400)], 1):
        own_count = [timer("env/step", [1], step) for step in range(300)]
        plant(tmp_path, number, [timer(STEP, [1], step) for step in steps] + own_count + [end(9)])
    assert runs.load(tmp_path).summary(STEP).count == 400
    chosen = [runs.load(tmp_path, attempt=number) for number in (1, 2)]
    assert runs.compare(*chosen).warnings == []


def test_an_actors_later_first_episode_is_not_where_the_training_resumed(tmp_path):
    for number, (steps, first) in enumerate([(range(300), 3), (range(200, 400), 7)], 1):
        lines = [timer(STEP, [1], step) for step in steps] + losses(steps)
        plant(tmp_path, number, lines + losses(range(first, 300), name="reward"))
    assert runs.load(tmp_path).summary("loss").count == 400


def test_a_next_stage_with_other_stats_is_no_evaluation(tmp_path):
    plant(tmp_path, 1, [timer(STEP, [1], step) for step in range(100)])
    lines = losses(range(100, 300), name="tuning")
    write(tmp_path / "2.jsonl", [start(2000, attempt=2, config={"stage": 2}), *lines])
    assert runs.load(tmp_path).config == {"stage": 2}


def test_an_evaluation_by_batches_leaves_the_trainings_later_scores(tmp_path):
    plant(tmp_path, 1, losses(range(300)) + losses([99, 199, 299], name="val/loss"))
    plant(tmp_path, 2, losses(range(50), name="val/loss"))
    assert runs.load(tmp_path).summary("val/loss").count == 53


def test_folds_that_begin_with_a_baseline_are_told_apart(tmp_path):
    with attempt(tmp_path, None) as go:
        for fold in (1, 2, 3):
            mon.record_many({"val/loss": 1}, step=0)
            go(range(1, 301), fold)
    run = runs.load(tmp_path)
    assert [run.summary("loss", labels={"pass": fold}).mean for fold in (1, 2, 3)] == [1, 2, 3]


def test_one_that_dies_before_its_first_step_replaces_nothing(tmp_path):
    plant(tmp_path, 1, losses(range(100)))
    plant(tmp_path, 2, [window("loss", [1])])
    assert runs.load(tmp_path).summary("loss").count == 101


def test_a_check_before_resuming_replaces_only_its_own_step(tmp_path):
    plant(tmp_path, 1, losses(range(100)) + losses(range(0, 100, 10), name="val"))
    plant(tmp_path, 2, losses([0, 60], 100, "val") + losses(range(55, 65)))
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.summary("val").sum) == (65, 5 + 200)


@pytest.mark.parametrize("scale", [0.1, 1000])
def test_steps_that_are_counted_apart_are_replaced_by_their_own_numbers(tmp_path, scale):
    def lines(steps):
        own = [round(step * scale) for step in steps if step % 10 == 0]
        return losses(steps) + losses(own, name="eval/score")

    plant(tmp_path, 1, lines(range(100)))
    plant(tmp_path, 2, lines(range(60, 80)))
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.summary("eval/score").count) == (80, 8)


def test_each_attempt_is_cut_at_the_earliest_of_those_after_it(tmp_path):
    for number, steps in enumerate([range(100), range(80, 120), range(50, 70), range(60, 65)], 1):
        plant(tmp_path, number, losses(steps, number))
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.summary("loss").sum) == (65, 50 + 10 * 3 + 5 * 4)


def test_numbers_in_events_are_replaced_like_stats(tmp_path):
    for number, steps in enumerate([range(100), range(50, 60)], 1):
        plant(tmp_path, number, [event("train", step, step, loss=number) for step in steps])
    assert runs.load(tmp_path).summary("train.loss").sum == 50 + 10 * 2


def test_attempts_without_steps_add_up_and_the_report_says_so(tmp_path):
    for number in (1, 2):
        plant(tmp_path, number, [window("items", [10])])
    run = runs.load(tmp_path)
    assert run.summary("items").sum == 20
    assert run.warnings[0].startswith("The figures add up attempts 1 and 2, which have no steps")


def test_a_resumed_run_is_read_once(tmp_path, monkeypatch):
    def parse(lines):
        parsed.append(len(lines))
        return parse_lines(lines)

    parsed = []
    monkeypatch.setattr(router, "parse_lines", parse)
    Job(steps=400).run(tmp_path)
    Job(steps=400, first_step=300, began=100.0, identity={"attempt": 2}).run(tmp_path)
    assert runs.load(tmp_path).summary("loss").count == 700
    assert sum(parsed) == sum(len(log.read_text().splitlines()) for log in tmp_path.iterdir())


def test_a_log_that_is_read_and_written_again_keeps_its_windows_steps(tmp_path):
    train(tmp_path / "a", range(5, 150), window_size=None)
    [log] = (tmp_path / "a").glob("*.jsonl")
    events = list(read_events(log))
    sink = JsonlSink(tmp_path / "copy.jsonl")
    sink.handle_batch(events)
    sink.close()
    assert runs.load(tmp_path / "copy.jsonl").to_dict()["first_step"] == 5
    assert not [key for each in events for key in each.data if "first_step" in key]


def test_folds_all_count_and_are_told_apart(tmp_path):
    with attempt(tmp_path) as go:
        for fold in (1, 2, 3):
            go(range(50), fold)
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.findings) == (150, [])
    assert [run.summary("loss", labels={"pass": fold}).sum for fold in (1, 2, 3)] == [50, 100, 150]
    assert "loss {pass=2}" in str(run)
    [line] = run.warnings
    assert "start over, as with folds, which makes 3 passes" in line
    assert runs.compare(run, run).step_time == pytest.approx((0.1, 0.1))
    pytest.importorskip("pandas")
    assert run.frame().query("stat == 'loss'").groupby("pass")["sum"].sum().max() == 150


@pytest.mark.parametrize(
    ("steps", "passes"), [(20, {"1-3": 60}), (120, {"1": 99, "1-2": 100, "2-3": 100, "3": 61})]
)
def test_a_window_of_time_that_holds_several_folds_names_them(tmp_path, steps, passes):
    with attempt(tmp_path, None) as go:
        for fold in (1, 2, 3):
            go(range(steps), fold)
    run = runs.load(tmp_path)
    rows = [row for row in run.to_dict()["stats"] if row["name"] == "loss"]
    assert {row["labels"]["pass"]: row["count"] for row in rows} == passes
    assert "hold several passes" in run.warnings[0]


@pytest.mark.parametrize("window_size", WINDOW_SIZES)
def test_a_count_of_epochs_between_the_steps_makes_no_pass(tmp_path, window_size):
    with attempt(tmp_path, window_size) as go:
        for epoch in range(3):
            go(range(70 * epoch, 70 * epoch + 70))
            mon.record_many({"score": 1}, step=epoch)
    assert [row["labels"] for row in runs.load(tmp_path).to_dict()["stats"]] == [{}] * 3


@pytest.mark.parametrize("batches", [None, 100])
def test_an_evaluations_own_count_leaves_the_windows_of_time_in_their_places(tmp_path, batches):
    for epochs in (range(2), range(2, 6)):
        with attempt(tmp_path, None) as go:
            for epoch in epochs:
                go(range(70 * epoch, 70 * epoch + 70))
                for step in range(batches) if batches else [epoch]:
                    mon.record_many({"val/score": 1}, step=step)
    run = runs.load(tmp_path)
    assert (run.summary("loss").count, run.warnings) == (420, [])
    assert run.summary("val/score").count == 6 * (batches or 1)


@pytest.mark.parametrize("lengths", [(50, 50, 50), (50, 30, 60), (30, 50, 40)])
def test_a_score_that_is_logged_once_in_each_fold_has_its_folds_pass(tmp_path, lengths):
    with attempt(tmp_path) as go:
        for fold, length in enumerate(lengths, 1):
            go(range(length))
            mon.record_many({"score": fold}, step=length - 1)
    run = runs.load(tmp_path)
    assert [run.summary("score", labels={"pass": fold}).sum for fold in (1, 2, 3)] == [1, 2, 3]


def test_a_resume_replaces_only_steps_of_the_last_fold(tmp_path):
    with attempt(tmp_path) as go:
        go(range(50), 1)
        go(range(30), 2)
    with attempt(tmp_path) as go:
        go(range(20, 50), 2)
        go(range(50), 3)
    run = runs.load(tmp_path)
    assert [run.summary("loss", labels={"pass": fold}).sum for fold in (1, 2, 3)] == [50, 100, 150]


def test_merged_windows_of_folds_are_not_added_to_the_ranks_own(tmp_path):
    lines = [window("x", [1], step, merged=merged) for step in (0, 1) for merged in (False, True)]
    plant(tmp_path, 1, lines * 2)
    assert runs.load(tmp_path).summary("x").count == 4


def test_steps_that_start_over_at_each_epoch_take_bounded_memory(tmp_path):
    def peak(epochs):
        log = plant(tmp_path / str(epochs), 1, losses(range(5)) * epochs)
        tracemalloc.start()
        try:
            run = runs.load(log)
            found = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        [row] = run.to_dict(group_by=())["stats"]
        assert (row["count"], row["series"]) == (5 * epochs, 11)
        return found

    assert peak(3000) < 1.2 * peak(1000)


def test_the_rates_of_passes_do_not_add_up(tmp_path):
    spans = [(second, second + 1) for second in range(1000, 1060)]
    plant(tmp_path, 1, [window("n", [7], s[0] % 5, span=s, kind="counter") for s in spans])
    [row] = runs.load(tmp_path).to_dict(group_by=())["stats"]
    assert {row["rate"], *(rate for _, rate in row["rate_trend"])} == {7}


def test_a_rollback_within_a_process_is_told_of(tmp_path):
    with attempt(tmp_path) as go:
        go([*range(100), *range(50, 60)])
    [line] = runs.load(tmp_path).warnings
    assert "goes back from step 99 to 50" in line


def test_a_window_that_ends_before_the_first_step_gives_no_second_step():
    trail = Trail("loss", first=3)
    trail.follow(WindowLine(1, "window", 0, "loss", 0, first_step=6, restarts=1), 2)
    assert trail.second == math.inf
