"""Durations, rates and shares are the same if the wall clock is set in mid-run."""

from types import SimpleNamespace

import pytest

import asyncmon as mon
from asyncmon import runs
from asyncmon._runtime import clock as library_clock
from asyncmon.testing import manual_clock
from tests.runs.planted import STEP, start, window, write

QUIET = {"stall_after": None, "blocked_after": None, "resource_interval": None}


@pytest.fixture
def clock():
    """A manual clock whose `set_wall` moves only the wall clock, and only for asyncmon."""
    with manual_clock() as manual:
        wall = library_clock.wall

        def set_wall(seconds):
            shift = round(seconds * 1e9)
            library_clock.wall = SimpleNamespace(time_ns=lambda: wall.time_ns() + shift)

        yield SimpleNamespace(advance=manual.advance, set_wall=set_wall)
        set_wall(0)


def train(folder, clock, seconds=0, at=None, window_size="step", steps=300):
    with mon.track(folder, window_size=window_size, **QUIET):
        for step in range(steps):
            if step == at:
                clock.set_wall(seconds)
            with mon.timer(STEP):
                clock.advance(0.08)
            clock.advance(0.02)
            mon.counter("clocked/tokens").inc(100)
            mon.emit("progress", done=step)
            mon.step(step)
    return runs.load(folder)


@pytest.mark.parametrize("window_size", ["step", None])
@pytest.mark.parametrize("seconds", [3600, -3600, -1])
@pytest.mark.parametrize("at", ["before", 0, 150, 299])
def test_the_figures_do_not_depend_on_it(tmp_path, clock, window_size, seconds, at):
    if at == "before":
        clock.set_wall(seconds)
    run = train(tmp_path, clock, seconds, at, window_size)
    report = run.to_dict()
    tokens = report["stats"][0]
    assert (tokens["name"], tokens["rate"]) == ("clocked/tokens", pytest.approx(1000))
    assert run.breakdown()[0].share == pytest.approx(0.8)
    assert (report["last_ns"] - report["first_ns"]) / 1e9 == pytest.approx(30)
    assert report["fields"][0]["last"] == 299
    assert (run.findings, run.warnings) == ([], [])


def test_a_comparison_does_not_depend_on_it(tmp_path, clock):
    steady = train(tmp_path / "a", clock, steps=60)
    found = runs.compare(steady, train(tmp_path / "b", clock, 3600, 30, steps=60))
    assert (found.verdict, found.ratio) == ("inconclusive", pytest.approx(1))


def test_how_long_a_killed_process_ran_does_not_depend_on_it(tmp_path, clock):
    [log] = train(tmp_path, clock, 3600, 30, steps=60).logs
    lines = (tmp_path / log).read_text().splitlines(keepends=True)
    (tmp_path / log).write_text("".join(lines[:-1]))
    assert "after 6.00 s" in runs.load(tmp_path).findings[0].message


def test_merged_windows_follow_rank_zeros_own(tmp_path):
    def counted(step, **fields):
        second = step + 3600 * (step >= 5)
        amounts = [1, 1] if "merged" in fields else [1]
        return window("n", amounts, step, span=(second, second + 1), kind="counter", **fields)

    lines = [start(rank=0), counted(0)]
    for step in range(1, 10):  # each merged window comes a step late
        lines.append(counted(step, clock_shift_ns=3600 * 10**9 * (step >= 5)))
        lines.append(counted(step - 1, merged=True))
    lines.append(counted(9, merged=True))
    [row] = runs.load(write(tmp_path / "log", lines)).to_dict()["stats"]
    assert (row["merged"], row["rate"]) == (True, 2)
