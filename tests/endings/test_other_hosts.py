"""Reading the states of ranks on other hosts, whose clocks differ from ours."""

import contextlib
import json
import os
import random
import re
import shutil
import threading
from pathlib import Path

import pytest

pytest.importorskip("fcntl")

from asyncmon import runs
from asyncmon._probes.resources import limits
from asyncmon._state.format import Memory
from tests.endings.ranks import AT_WORK, IN_ALL_REDUCE, IN_READ, Ranks, in_collective

DAYS_AGO = -3 * 24 * 3600


@pytest.fixture
def job(tmp_path):
    """Those that are `beating` rewrite their states, and the `locked` ones hold their locks."""
    stack = contextlib.ExitStack()

    def start(states, skew=0, locked=None, beating=()):
        ranks = stack.enter_context(contextlib.closing(Ranks(tmp_path, states, skew)))
        ranks.lock(ranks.states if locked is None else locked)
        is_over = threading.Event()

        def beat():
            while not is_over.wait(0.3):
                for rank in beating:
                    ranks.write(rank)

        thread = threading.Thread(target=beat)
        thread.start()
        stack.callback(thread.join)
        stack.callback(is_over.set)
        return ranks

    with stack:
        yield start


def states_in(run):
    return [(row["who"], row["state"]) for row in run.to_dict()["now"]]


@pytest.mark.parametrize("skew", [-3600, 3600])
@pytest.mark.parametrize("locked", [[0], []], ids=["locks", "no locks"])
def test_one_whose_state_changes_is_running(job, tmp_path, skew, locked):
    job([AT_WORK], skew, locked, beating=[0])
    run = runs.load(tmp_path)
    assert (run.status, run.findings, states_in(run)) == ("running", [], [("rank 0", "running")])


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_one_that_holds_its_lock_is_frozen_and_one_that_does_not_is_gone(job, tmp_path, skew):
    job([AT_WORK] * 3, skew, locked=[0, 1], beating=[0])
    run = runs.load(tmp_path)
    expected = {"rank 0": "running", "rank 1": "frozen, or holding the GIL", "rank 2": "gone"}
    assert dict(states_in(run)) == expected
    assert run.to_dict()["ending"] == "running at step 411, having lost rank 2"
    assert [(one.code, one.rank, one.line) for one in run.findings] == [("unfinished", 2, 50)]


def test_alike_ranks_are_one_row_and_the_odd_one_is_named(job, tmp_path):
    job([IN_READ if rank == 5 else IN_ALL_REDUCE for rank in range(64)], beating=range(64))
    run = runs.load(tmp_path)
    [hang] = run.findings
    assert (hang.code, hang.rank, hang.line, hang.function) == ("hang", 5, 31, "read")
    assert hang.message.startswith(
        "Ranks 0-4 and 6-63 have waited 10.0 min in all_reduce (number 412), "
        "at train.py:88 in main. Rank 5 never entered it"
    )
    assert states_in(run) == [("rank 5", "waiting"), ("ranks 0-4 and 6-63", "waiting")]


ODD_ONES = {
    "evaluates": (AT_WORK, None),
    "calls another collective": (in_collective("barrier", 95), (2, 95)),
    "is in the same": (IN_ALL_REDUCE, (0, 88)),
}


@pytest.mark.parametrize("case", ODD_ONES)
def test_what_the_third_rank_does_decides_whether_it_is_a_hang(job, tmp_path, case):
    odd, named = ODD_ONES[case]
    job([IN_ALL_REDUCE, IN_ALL_REDUCE, odd], beating=range(3))
    found = [(finding.rank, finding.line) for finding in runs.load(tmp_path).findings]
    assert found == ([named] if named else [])


def test_a_frozen_rank_is_the_cause(job, tmp_path):
    job([IN_ALL_REDUCE, AT_WORK], skew=-600, beating=[0])
    [hang] = runs.load(tmp_path).findings
    assert (hang.code, hang.rank, hang.line) == ("hang", 1, 50)


@pytest.mark.parametrize(("counted", "is_told"), [(7, False), (8, True)])
def test_the_oom_killer_is_named_only_if_the_container_counts_a_new_kill(
    job, tmp_path, counted, is_told
):
    def with_count(count):
        return AT_WORK | {"memory": Memory(2**30, 2**34, 2**29, 9, "/job", count)}

    job([with_count(7), with_count(counted) | {"status": "terminated"}], DAYS_AGO, locked=[])
    message = next(one.message for one in runs.load(tmp_path).findings if one.rank == 0)
    assert ("OOM killer" in message) == is_told
    assert "1.00 GiB of the 16.0 GiB that it may, and had grown by 512 MiB" in message


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("memory.events", "oom 5\noom_kill 3\n"),
        ("memory.oom_control", "oom_kill_disable 0\noom_kill 3"),
    ],
)
def test_both_versions_of_cgroups_give_their_count(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert (limits.oom_kills(tmp_path), limits.oom_kills(tmp_path / "none")) == (3, None)


FOREIGN = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "binary": lambda path: path.write_bytes(bytes(range(256)) * 2**15),
    "other JSON": lambda path: path.write_text('{"version": 1}'),
    "deep JSON": lambda path: path.write_text("[" * 10**5),
    "newer": lambda path: path.write_text(path.read_text().replace('"version":1', '"version":2')),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("case", FOREIGN)
def test_a_file_that_holds_no_state_is_left_out_with_a_warning(job, tmp_path, case):
    path = job([AT_WORK], DAYS_AGO, locked=[]).path(0)
    FOREIGN[case](path)
    run = runs.load(tmp_path)
    assert (run.status, [path.name in warning for warning in run.warnings]) == (
        "unfinished",
        [True],
    )


def test_no_damage_to_a_state_fails_a_report(job, tmp_path):
    path = job([IN_READ, IN_ALL_REDUCE], DAYS_AGO, locked=[]).path(1)
    whole = path.read_text()
    chance = random.Random(0)
    junk = ["null", "-1", "1e999", "NaN", "9" * 400, '""', "[]", '"\\ud800"', "0"]
    values = list(re.finditer(r'(?<=[:,\[])("[^"]*"|[\d.]+)(?=[,\]}])', whole))
    for value in values:
        path.write_text(whole[: value.start()] + chance.choice(junk) + whole[value.end() :])
        assert str(runs.load(tmp_path)).startswith("attempt1")


def test_a_death_long_after_the_last_window_says_what_may_be_missing(job, tmp_path):
    job([AT_WORK], DAYS_AGO, locked=[])
    [warning] = runs.load(tmp_path).warnings
    assert warning.startswith("What was recorded in the last 16.7 min before the death may be")


def test_a_state_that_a_release_has_stored_still_names_its_line():
    samples = Path(__file__).parents[1] / "samples"
    for name, code, line in (
        ("hung", "hang", 5),
        ("hung-child", "hang", 3),
        ("crashed", "crashed", 5),
    ):
        first = runs.load(samples / f"run-v1-{name}").findings[0]
        assert (first.code, first.line) == (code, line)


def test_a_stored_loop_has_its_stall_in_a_step_and_the_hang_of_the_thread_that_it_joins():
    run = runs.load(Path(__file__).parents[1] / "samples" / "run-v2-stalled")
    found = [(finding.code, finding.line) for finding in run.findings]
    assert found == [("hang", 6), ("terminated", 19), ("stall", 14)]


@pytest.mark.parametrize(("window", "seconds"), [(2, 9), (20, 19)])
def test_a_block_that_may_still_wait_to_be_logged_lowers_no_share(tmp_path, window, seconds):
    sample = Path(__file__).parents[1] / "samples" / "run-v2-start-up"
    [state] = shutil.copytree(sample, tmp_path / "run").glob(".*.state")
    fields = json.loads(state.read_text()) | {"window": window, "seconds": seconds}
    state.write_text(json.dumps(fields) + "\n")
    [steps] = runs.load(tmp_path / "run").breakdown()
    assert steps.share == pytest.approx(1, abs=0.02)


def test_a_stored_training_that_was_killed_has_its_start_up_in_no_share():
    run = runs.load(Path(__file__).parents[1] / "samples" / "run-v2-start-up")
    [steps] = run.breakdown()
    assert (run.status, steps.count) == ("unfinished", 55)
    assert steps.share == pytest.approx(1, abs=0.02)
