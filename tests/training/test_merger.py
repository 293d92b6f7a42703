import json
from pathlib import Path

import pytest

from asyncmon import Aggregation, Summary
from asyncmon.training._merger import Merger
from asyncmon.training._reports import Report, Step, Window, decode, encode

SECOND = 10**9
SAMPLE = Path(__file__).parents[1] / "samples" / "ranks-v1.jsonl"


def window(values, name="loss", unit=None):
    return Window((name, ()), unit, (Aggregation.SUM,), SECOND, 10 * SECOND, Summary.of(values))


class Job:
    """Three ranks with a time-out of 8 s."""

    def __init__(self):
        self.merger, self.now = Merger(3, 8 * SECOND, 0, lambda: None), 0

    def step(self, rank, number, *windows, lane="*"):
        report = Report(Step((lane,), (0, number, 0), 0), list(windows or [window([rank])]))
        return self.merger.receive(rank, decode(encode(report)))

    def wait(self, seconds, alive=(0, 1, 2)):
        events = self.merger.take_due()
        for _ in range(seconds):
            self.now += SECOND
            self.merger.set_time(self.now)
            for rank in alive:
                self.merger.hear(rank)
            events += self.merger.take_due()
        return events


def outline(events):
    return [(each.step, each.data.get("ranks") or each.data["loss.sum"]) for each in events]


def test_a_step_is_logged_once_all_ranks_have_ended_it():
    job = Job()
    job.step(2, 0, window([5.0], unit="s"))
    job.step(0, 0, window([1.0, 2.0, 4.0], unit="s"))
    assert job.wait(7) == []
    job.step(1, 0, window([6.0], unit="s"))
    [event] = job.wait(20)
    assert (event.merged, event.rank, event.slowest_rank) == (True, None, 1)
    assert (event.summary.sum, event.summary.last) == (18, 5)


def test_a_slow_rank_is_named_is_not_waited_for_again_and_may_return():
    job = Job()
    job.step(0, 0), job.step(1, 0)
    assert outline(job.wait(8)) == [(0, [2]), (0, 1)]
    job.step(0, 1), job.step(1, 1)
    assert outline(job.wait(0)) == [(1, [2]), (1, 1)]
    assert [job.step(2, 0), job.step(2, 1)] == [False, False]
    job.step(0, 2), job.step(1, 2)
    assert job.wait(1) == []
    job.step(2, 2)
    assert outline(job.wait(0)) == [(2, 3)]


def test_a_silent_rank_is_named_once_even_without_steps():
    job = Job()
    assert job.wait(7, alive=(0, 2)) == []
    assert outline(job.wait(60, alive=(0, 2))) == [(None, [1])]


def test_a_pause_of_rank_0_is_not_blamed_on_the_others():
    job = Job()
    job.step(0, 0)
    job.merger.set_time(3600 * SECOND)
    assert job.merger.take_due() == []


def test_an_evaluator_on_one_rank_does_not_disturb_the_trainers():
    job = Job()
    job.step(0, 8, lane="eval/*")
    assert outline(job.wait(8)) == [(8, [1, 2]), (8, 0)]
    job.step(0, 10), job.step(1, 10)
    assert job.wait(1) == []
    job.step(2, 10)
    assert outline(job.wait(0)) == [(10, 3)]


def test_time_windows_land_in_exactly_one_of_rank_0s_intervals():
    job, events = Job(), []
    for seconds, rank, value in [(10, 0, 1), (0, 1, 2), (4, 2, 4), (6, 0, 8), (4, 2, 16)]:
        events += job.wait(seconds)
        job.merger.receive(rank, Report(None, [window([value])]))
    events += job.wait(30)
    assert [event.summary.sum for event in events] == [3, 12, 16]
    assert {event.end_ns - event.start_ns for event in events} == {10 * SECOND}


def test_the_slowest_rank_is_judged_by_all_its_windows_in_an_interval():
    job = Job()
    for rank, values in [(0, [1.0] * 9), (0, [5.0]), (1, [2.0] * 10)]:
        job.merger.receive(rank, Report(None, [window(values, unit="s")]))
    [event] = job.wait(30)
    assert event.slowest_rank == 1


def test_the_first_format_is_still_read():
    stepped, alive = map(decode, SAMPLE.read_bytes().splitlines())
    assert stepped.step == (("*",), (0, 7, 0), 1)
    assert stepped.windows[0].key == ("loss", (("split", "eval"),))
    assert stepped.windows[0].summary == Summary.of([1.0, 3.0])
    assert alive == (None, [])


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"step": [["*"], "x", 0]}, {"windows": [[1]]}, {"windows": None}],
)
def test_a_malformed_report_is_refused(change):
    fields = json.loads(SAMPLE.read_bytes().splitlines()[0]) | change
    with pytest.raises(ValueError, match="is no report"):
        decode(json.dumps(fields).encode())
