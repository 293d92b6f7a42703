"""Unchanged programs that die or hang. benchmarks/endings.py runs all of them as ranks too."""

import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("fcntl")

from asyncmon._probes import stacks
from benchmarks import endings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals and /proc")
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="it needs torch")

WAYS = [*endings.marks(), *endings.HEALTHY]
if not stacks.can_look_often():  # a busy process with threads then has no stacks in its state
    WAYS.remove("killed")


def wrongly_named(ways, folder, has_ranks=False):
    """They mostly wait, so all run at once."""
    with ThreadPoolExecutor(len(ways)) as pool:
        runs = pool.map(lambda way: endings.run_way(way, folder / way, has_ranks), ways)
    named = zip(ways, runs, strict=True)
    return {way: str(run) for way, run in named if not endings.is_right(way, run, has_ranks)}


@pytest.mark.parametrize("part", [0, 1, 2])
def test_the_first_finding_names_the_line_and_what_only_seems_stuck_is_no_hang(tmp_path, part):
    ways = [way for way in WAYS if "loader" not in way]
    assert wrongly_named(ways[part::3], tmp_path) == {}


@needs_torch
def test_the_line_in_a_loaders_worker_is_named(tmp_path):
    assert wrongly_named([way for way in WAYS if "loader" in way], tmp_path) == {}


@needs_torch
def test_the_odd_rank_is_named_with_the_collective_that_the_others_wait_in(tmp_path):
    run = endings.run_way("stuck_read", tmp_path, has_ranks=True)
    assert endings.is_right("stuck_read", run, has_ranks=True), run
    assert "Ranks 0, 1 and 3 have waited" in run.findings[0].message
    assert "in all_reduce (number" in run.findings[0].message
    assert run.to_dict()["ending"] == "hung at step 19, stopped by SIGTERM"


@needs_torch
def test_a_rank_that_was_busy_until_a_collective_timed_out_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLECTIVES_TIME_OUT", "7")
    run = endings.run_way("long_evaluation", tmp_path, has_ranks=True, patience=60)
    hang = run.findings[0]
    assert (hang.code, hang.rank, hang.function) == ("hang", endings.ODD_RANK, "long_evaluation")
    assert run.to_dict()["ending"] == "hung at step 19, until a collective timed out"
