from pathlib import Path

import numpy as np
import pytest

from asyncmon import Aggregation, Summary
from asyncmon._events.delivery.accounting import DeliveryCounts, Losses
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate
from asyncmon.remote._frame import Frame, Header, Period, Step, encode
from asyncmon.remote._ranks.merger import Merger
from asyncmon.remote._table import to_table

SECOND = 10**9
SAMPLE = Path(__file__).parents[1] / "samples" / "ranks-v1.jsonl"


def window(values, name="loss", unit=None, kind="samples"):
    info = SeriesInfo(name, (), kind, unit, None if kind == "gauge" else (Aggregation.SUM,))
    return info, Aggregate(Summary.of(values))


class Job:
    """Ranks with a time-out of 8 s."""

    def __init__(self, size=3):
        self.counts = DeliveryCounts("merge_ranks", Losses(print))
        self.merger, self.now = Merger(size, 8 * SECOND, 0, lambda: None, self.counts), 0

    def step(self, rank, number, *windows, lane="*"):
        header = Header(step=Step((lane,), (0, number, 0), 0))
        self.merger.receive(rank, encode(Frame(header, to_table(windows or [window([rank])]))))

    def period(self, rank, number, *windows):
        header, table = Header(period=Period(10 * SECOND, number)), to_table(windows, [10 * SECOND])
        self.merger.receive(rank, encode(Frame(header, table)))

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
    job.step(2, 0), job.step(2, 1)
    assert job.counts.dropped.value == 2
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
        job.period(rank, job.now // (10 * SECOND), window([value]))
    events += job.wait(30)
    assert [event.summary.sum for event in events] == [3, 12, 16]
    assert {event.end_ns - event.start_ns for event in events} == {10 * SECOND}


def test_the_slowest_rank_is_judged_by_all_its_windows_in_an_interval():
    job = Job()
    for rank, values in [(0, [1.0] * 9), (0, [5.0]), (1, [2.0] * 10)]:
        job.period(rank, 0, window(values, unit="s"))
    [event] = job.wait(30)
    assert event.slowest_rank == 1


def test_a_gauge_does_not_flicker_when_a_ranks_windows_come_at_an_intervals_edge():
    job, events = Job(2), []
    for number in range(1, 7):
        events += job.wait(10 * number - job.now // SECOND)
        job.period(0, number, window([1], kind="gauge"))
        events += job.wait(number % 2)  # just too late for the interval, or just in time
        job.period(1, 70 + number, window([10], kind="gauge"))
    events += job.wait(30)
    assert [each.data["loss.value"] for each in events] == [1, 11, 11, 11, 11, 11, 10]


def test_a_gauge_leaves_out_a_rank_that_has_died():
    job = Job()
    for step, ranks in enumerate([(0, 1, 2), (0, 1)]):
        for rank in ranks:
            job.step(rank, step, window([10**rank], kind="gauge"))
    events = [each for each in job.wait(9, alive=(0, 1)) if "ranks" not in each.data]
    assert [each.data["loss.value"] for each in events] == [111, 11]


def test_1024_ranks_in_any_order_give_what_one_process_gives():
    job, random = Job(1024), np.random.default_rng(0)
    values = random.lognormal(size=(1024, 5))
    values[700] += 50
    for rank in random.permutation(1024).tolist():
        own = [window([rank], name="some")] * (rank % 100 == 1)
        job.step(rank, 0, *own, window(values[rank], unit="s"))
    events = {each.stat: each for each in job.wait(0)}
    got, wanted = events["loss"].summary, Summary.of(values)
    assert (got.count, got.min, got.max, got.last) == (5120, wanted.min, wanted.max, wanted.last)
    assert (got.mean, got.stddev) == pytest.approx((values.mean(), values.std()), rel=1e-12)
    assert got.to_dict()["positive"] == wanted.to_dict()["positive"]
    assert events["loss"].slowest_rank == 700
    assert (events["some"].summary.count, events["some"].summary.last) == (11, 1001)


def test_a_report_of_the_first_release_is_counted_as_dropped(caplog):
    """Ranks of one job run one version. Nobody stores these, so they are refused, not misread."""
    job = Job()
    job.merger.receive(1, SAMPLE.read_bytes().splitlines()[0])
    assert (job.wait(0), job.counts.dropped.value) == ([], 1)
    assert "rank 1 sent no frame" in caplog.text
