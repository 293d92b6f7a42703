import contextlib
import os
import pickle
import queue
import socket
import threading

import anyio
import pytest

import asyncmon
from asyncmon.remote._ranks import store as store_module
from asyncmon.training import merge_ranks

dist = pytest.importorskip("torch.distributed")


class Job:
    """Ranks as buses of one process."""

    def __init__(self, size, store=None, **options):
        self.store, self.merged = store or dist.HashStore(), queue.SimpleQueue()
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
    monkeypatch.setattr(store_module, "_MAX_VALUE", 100)
    job = Job(2)
    for bus in job.buses:
        bus.record("x" * 1000, 1)
        bus.step(0)
    assert job.merged.get().summary.count == 2
    job.finish()


def test_every_kind_of_series_keeps_its_kind_and_its_errors():
    job = Job(3)
    for rank, bus in enumerate(job.buses):
        bus.counter("tokens").inc(10**rank)
        for rule in ("sum", "mean", "min", "max"):
            bus.gauge(rule, merge=rule).set(10**rank)
        with contextlib.suppress(KeyError), bus.timer("lookup"):
            {0: 0}[rank]
        bus.step(0)
    events = {each.stat: each for each in job.finish() if each.step == 0}
    assert (events["tokens"].kind, events["tokens"].data["tokens.sum"]) == ("counter", 111)
    assert (events["lookup"].kind, events["lookup"].errors) == ("timer", {"KeyError": 2})
    for rule, value in {"sum": 111, "mean": 37, "min": 1, "max": 100}.items():
        assert events[rule].kind == "gauge"
        assert list(events[rule].data.values()) == pytest.approx([value] * 4)


def test_a_job_that_never_ends_a_step_is_merged_by_time():
    job = Job(2)
    for bus in job.buses:
        bus.get_stat("requests", window_size=0.05).add(1)
    total = 0
    while total < 2:
        total += (event := job.merged.get()).summary.count
        assert event.step is None
    assert job.finish() == []


def test_a_rank_that_writes_before_rank_0_reads_loses_nothing_on_a_file_store(tmp_path):
    """Its `delete_key` is true whether or not the key was there."""
    store = dist.FileStore(str(tmp_path / "store"), 1)
    sender = store_module.StoreSender(store, "job", 1, 2)
    receiver, received = store_module.StoreReceiver(store, "job", 2), []
    for number in range(30):
        sender.put(b"%d" % number)
        sender.send()
        if number % 7 == 3:
            received += receiver.fetch()
    sender.leave(has_failed=False)
    received += receiver.fetch()
    assert [int(bytes(each)) for news in received for each in news.messages] == list(range(30))


def test_a_job_merges_over_a_file_store(tmp_path):
    job = Job(2, dist.FileStore(str(tmp_path / "store"), 1))
    for step in range(3):
        for bus in job.buses:
            bus.record("loss", 1)
            bus.step(step)
        assert job.merged.get().summary.count == 2
    assert job.finish() == []


@pytest.mark.parametrize("had_a_turn", [False, True])
@pytest.mark.parametrize("rank_0_is_first", [False, True])
def test_what_an_earlier_attempt_left_in_the_store_is_ignored(
    monkeypatch, had_a_turn, rank_0_is_first
):
    store = dist.HashStore()
    old = store_module.StoreSender(store, "job", 1, 2)
    if had_a_turn:
        list(store_module.StoreReceiver(store, "job", 2).fetch())
    else:  # only then does it take the launcher to tell the attempts apart
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    old.put(b"old"), old.send(), old.put(b"old"), old.leave(has_failed=True)

    receiver = store_module.StoreReceiver(store, "job", 2)
    assert not rank_0_is_first or list(receiver.fetch()) == []
    new = store_module.StoreSender(store, "job", 1, 2)
    new.put(b"new"), new.send()
    assert list(receiver.fetch()) == []
    new.send()
    assert list(receiver.fetch()) == [(1, [b"new"], False, False)]


@pytest.mark.parametrize("failing", [0, 1])
def test_after_a_failure_rank_0_neither_waits_for_the_others_nor_warns(caplog, failing):
    job = Job(3, timeout=10**6)
    job.merges[failing].__exit__(RuntimeError, RuntimeError(), None)
    job.merges[0].close()
    assert 2 in job.merged.get().data["ranks"]
    job.finish()
    assert caplog.text == ""


def test_a_stall_names_its_rank_host_and_process(clock):
    job, stalls = Job(2), []
    for bus in job.buses:
        handle = bus.register_event_handler(stalls.append, match="asyncmon.stall")
        with handle, asyncmon.watchdog(1, bus=bus), bus.timer("all_reduce"):
            clock.advance(2)
    job.finish()
    assert [(each.data["rank"], each.data["pid"], each.data["host"]) for each in stalls] == [
        (rank, os.getpid(), socket.gethostname()) for rank in range(2)
    ]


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
        sender = store_module.StoreSender(store, "asyncmon/1", 1, 2)
        sender.put(pickle.dumps(Trap()))
        sender.leave(has_failed=False)
    assert not Trap.sprung.is_set()
    assert "rank 1 sent no frame" in caplog.text
    assert "asyncmon.dropped" in [series.name for series in bus.collect()]


class StoreThat:
    """A store that works for the test's thread, and calls `misbehave` for the merge's."""

    def __init__(self, misbehave):
        self.real, self.misbehave = dist.HashStore(), misbehave

    def __getattr__(self, name):
        if name not in store_module.STORE_METHODS:
            raise AttributeError(name)
        is_main = threading.current_thread() is threading.main_thread()
        return getattr(self.real, name) if is_main else self.misbehave


def lose_connection(*args):
    raise RuntimeError("connection reset")


def test_a_store_that_fails_ends_the_merge_and_not_the_training(bus, events, caplog):
    with merge_ranks(store=StoreThat(lose_connection), rank=1, world_size=2, bus=bus):
        bus.record("loss", 1)
    assert "rank 1 lost the job's store" in caplog.text
    assert (events[0].rank, events[0].merged) == (1, False)


@pytest.mark.anyio
async def test_async_with_leaves_the_loop_free_while_rank_0_waits(bus, events):
    options = {"store": dist.HashStore(), "world_size": 2, "timeout": 100}

    async def rank_1():
        # Rank 0 logs its window as it starts to leave.
        await events.wait_for(asyncmon.STAT_EVENT, timeout=None)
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
    callers, release = queue.SimpleQueue(), threading.Event()

    def hang(*args):
        callers.put(threading.current_thread())
        release.wait()

    with merge_ranks(store=StoreThat(hang), rank=0, world_size=2, timeout=0.01, bus=bus):
        thread = callers.get()
    release.set()
    thread.join()
    assert callers.empty()
    assert "did not answer in time" in caplog.text


def test_a_missing_process_group_is_explained(bus):
    with pytest.raises(RuntimeError, match="init_process_group"):
        merge_ranks(bus=bus)


def test_a_rank_without_a_store_is_explained(bus):
    with pytest.raises(TypeError, match="together"):
        merge_ranks(rank=0, bus=bus)


def test_a_rank_outside_the_job_is_explained(bus):
    with pytest.raises(ValueError, match="below world_size=1"):
        merge_ranks(store=dist.HashStore(), rank=1, world_size=1, bus=bus)


def test_a_second_merge_of_one_bus_is_refused(bus):
    options = {"store": dist.HashStore(), "rank": 0, "world_size": 1, "bus": bus}
    with merge_ranks(**options), pytest.raises(RuntimeError, match="already"):
        merge_ranks(**options)
