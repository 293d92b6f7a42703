import pickle
import queue
import threading

import anyio
import pytest

import asyncmon
from asyncmon.training import _post, merge_ranks

dist = pytest.importorskip("torch.distributed")


class Job:
    """Ranks as buses of one process."""

    def __init__(self, size, **options):
        self.store, self.merged = dist.HashStore(), queue.SimpleQueue()
        self.buses = [asyncmon.Bus() for _ in range(size)]
        self.handle = self.buses[0].register_event_handler(self.keep)
        options |= {"timeout": 100, "store": self.store, "world_size": size}
        self.merges = []
        for rank, bus in enumerate(self.buses):
            bus.configure(window_size="step")
            self.merges.append(merge_ranks(rank=rank, bus=bus, **options))

    def keep(self, event):
        if getattr(event, "merged", True):
            self.merged.put(event)

    def finish(self):
        with self.handle:
            for merge in reversed(self.merges):
                merge.close()
        return [self.merged.get() for _ in range(self.merged.qsize())]


def test_ranks_that_hold_different_stats_give_their_union():
    job = Job(3)
    for bus, names in zip(job.buses, ["a", "ab", ""], strict=True):
        for name in names:
            bus.record(name, 1)
        bus.step(4)
    events = job.merged.get(), job.merged.get()
    assert {each.stat: (each.step, each.summary.count) for each in events} == {
        "a": (4, 2),
        "b": (4, 1),
    }
    assert job.finish() == []
    assert [each.summary.count for each in job.buses[0].collect()] == [1], "local samples only"


def test_steps_may_repeat_start_over_and_lag():
    job, steps = Job(2), [(0, "*"), (1, "*"), (1, "*"), (0, "*"), (9, "*"), (3, "lo*")]
    for bus in job.buses:
        for index, (step, match) in enumerate(steps):
            bus.record("loss", index)
            bus.step(step, match=match)
    assert [(each.step, each.summary.sum) for each in job.finish()] == [
        (step, 2 * index) for index, (step, _) in enumerate(steps)
    ]


def test_windows_left_open_are_merged_at_the_end_if_they_match():
    job = Job(2, match="kept/*")
    for bus in job.buses:
        bus.get_stat("kept/timed", window_size=3600).add(1)
        bus.record("kept/stepped", 10)
        bus.record("private", 100)
    assert sum(each.summary.sum for each in job.finish()) == 22


def test_the_store_does_not_grow_with_the_run():
    job = Job(2)
    for first in range(0, 300, 100):
        for bus in job.buses:
            for step in range(first, first + 100):
                bus.record("loss", step)
                bus.step(step)
        assert [job.merged.get().step for _ in range(100)] == list(range(first, first + 100))
        assert job.store.num_keys() <= 2 * 4
    job.finish()
    assert job.store.num_keys() == 2


def test_a_report_larger_than_one_value_arrives_whole(monkeypatch):
    monkeypatch.setattr(_post, "_MAX_VALUE", 300)
    job = Job(2)
    for bus in job.buses:
        bus.record("x" * 1000, 1)
        bus.step(0)
    assert job.merged.get().summary.count == 2
    job.finish()


class Trap:
    sprung = threading.Event()

    def __reduce__(self):
        return Trap.spring, ()

    @staticmethod
    def spring():
        Trap.sprung.set()


def test_a_pickle_in_the_store_is_counted_as_dropped_and_never_loaded(bus, caplog):
    store = dist.HashStore()
    with merge_ranks(store=store, rank=0, world_size=2, bus=bus):
        store.set("asyncmon/1/last/1", b"+" + pickle.dumps(Trap()) + b"\n")
    assert not Trap.sprung.is_set()
    assert "from rank 1" in caplog.text
    assert "asyncmon.dropped" in [series.name for series in bus.collect()]


def test_a_store_that_fails_ends_the_merge_and_not_the_training(bus, events, caplog):
    class Failing:
        add = staticmethod(dist.HashStore().add)

        def fail(self, *args):
            raise RuntimeError("connection reset")

        check = compare_set = delete_key = multi_get = multi_set = set = fail

    with merge_ranks(store=Failing(), rank=1, world_size=2, bus=bus):
        bus.record("loss", 1)
    assert "rank 1 lost the job's store" in caplog.text
    assert (events[0].rank, events[0].merged) == (1, False)


@pytest.mark.anyio
async def test_async_with_leaves_the_loop_free_while_rank_0_waits(bus, events):
    options = {"store": dist.HashStore(), "world_size": 2, "timeout": 100}

    async def rank_1():
        await events.wait_for(
            asyncmon.STAT_EVENT, timeout=None
        )  # which rank 0 logs as it starts to leave
        async with merge_ranks(rank=1, bus=(other := asyncmon.Bus()), **options):
            other.record("loss", 2)

    async with anyio.create_task_group() as tasks, merge_ranks(rank=0, bus=bus, **options):
        tasks.start_soon(rank_1)
        bus.get_stat("loss", window_size="step").add(1)
    assert sum(each.summary.sum for each in events if each.merged) == 3


@pytest.mark.anyio
async def test_a_cancelled_async_with_still_ends_the_merge(bus):
    options = {"store": dist.HashStore(), "rank": 0, "world_size": 1, "bus": bus}
    with anyio.CancelScope() as scope:
        async with merge_ranks(**options):
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    merge_ranks(**options).close()  # or it would refuse a second merge


def test_a_merge_that_has_ended_starts_no_further_call_of_a_slow_store(bus, caplog):
    """In a process that is exiting, such a call ends in an abort."""
    real, callers, release = dist.HashStore(), queue.SimpleQueue(), threading.Event()

    class Slow:
        add = staticmethod(real.add)

        def hang(self, *args):
            callers.put(threading.current_thread())
            release.wait()

        check = compare_set = delete_key = multi_get = multi_set = set = hang

    with merge_ranks(store=Slow(), rank=0, world_size=2, timeout=0.01, bus=bus):
        thread = callers.get()
    release.set()
    thread.join()
    assert callers.empty()
    assert "did not answer in time" in caplog.text


def test_misuse_is_explained(bus):
    with pytest.raises(RuntimeError, match="init_process_group"):
        merge_ranks(bus=bus)
    with pytest.raises(TypeError, match="together"):
        merge_ranks(rank=0, bus=bus)
    options = {"store": dist.HashStore(), "world_size": 1, "bus": bus}
    with pytest.raises(ValueError, match="below world_size=1"):
        merge_ranks(rank=1, **options)
    with merge_ranks(rank=0, **options), pytest.raises(RuntimeError, match="already"):
        merge_ranks(rank=0, **options)
