"""Nothing is lost in silence, whatever the order of things."""

import asyncio
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from asyncmon import Bus


class Probe:
    """A handler beside its own count of what it should have been offered."""

    def __init__(self, bus, kind, match, capacity, overflow):
        self.kind, self.match = kind, match
        self.offered, self.handled, self.raised, self.is_registered = 0, [], 0, True
        callback = self.in_task if kind == "task" else self.call
        self.handle = bus.register_event_handler(
            callback, match=match, threaded=kind == "thread", capacity=capacity, overflow=overflow
        )

    def call(self, event):
        assert self.is_registered
        self.finish(event)

    async def in_task(self, event):
        assert self.is_registered
        await asyncio.sleep(0)
        self.finish(event)

    def finish(self, event):
        if event.data["poison"]:
            self.raised += 1
            raise ValueError
        self.handled.append(event.data["n"])


class Accounting(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.bus, self.runner = Bus(), asyncio.Runner()
        self.probes, self.count = [], 0

    @rule(
        kind=st.sampled_from(["inline", "thread", "task"]),
        match=st.sampled_from(["*", "a", "b"]),
        capacity=st.integers(1, 4),
        overflow=st.sampled_from(["drop_oldest", "drop_newest"]),
    )
    def register(self, **options):
        self.probes.append(Probe(self.bus, **options))

    @rule(name=st.sampled_from("ab"), poisons=st.lists(st.booleans(), min_size=1, max_size=6))
    def emit(self, name, poisons):
        for poison in poisons:
            self.count += 1
            self.bus.emit(name, n=self.count, poison=poison)
            for probe in self.probes:
                probe.offered += probe.is_registered and probe.match in ("*", name)

    @precondition(lambda self: self.probes)
    @rule(data=st.data())
    def unregister(self, data):
        probe = self.probes[data.draw(st.integers(0, len(self.probes) - 1))]
        self.bus.unregister_event_handler(probe.handle)
        probe.is_registered = False

    @rule(turns=st.integers(0, 8))
    def host_and_cancel(self, turns):
        async def host():
            async with self.bus.running():
                await asyncio.Future()

        async def main():
            task = asyncio.create_task(host())
            for _ in range(turns):
                await asyncio.sleep(0)
            for each in asyncio.all_tasks() - {asyncio.current_task()}:
                each.cancel()
            await asyncio.wait([task])

        self.runner.run(main())

    @rule()
    def flush(self):
        assert self.runner.run(self.bus.aflush(60))
        for probe in self.probes:
            counts = probe.handle.statistics()
            assert counts.pending == 0
            assert (counts.delivered, counts.failed) == (len(probe.handled), probe.raised)
            assert counts.dropped == probe.offered - len(probe.handled) - probe.raised

    @invariant()
    def every_event_is_accounted_for_and_in_order(self):
        for probe in self.probes:
            counts = probe.handle.statistics()
            assert (
                probe.offered == counts.delivered + counts.dropped + counts.failed + counts.pending
            )
            assert counts.pending >= 0
            handled = probe.handled.copy()
            assert handled == sorted(set(handled))

    def teardown(self):
        self.flush()
        for probe in self.probes:
            self.bus.unregister_event_handler(probe.handle)
        self.runner.close()


TestAccounting = Accounting.TestCase
TestAccounting.settings = settings(
    max_examples=60, stateful_step_count=25, derandomize=True, deadline=None, database=None
)


@pytest.mark.timeout(300)
def test_a_million_samples_and_events_from_8_threads_and_100_tasks_are_exact():
    bus, each_thread, each_task = Bus(), 100_000, 2_000
    bus.configure(window_size=0.005)
    slow_window = bus.get_stat("long", window_size=1.1)
    latest, disorder, windows = defaultdict(lambda: defaultdict(int)), [], []

    def checker(kind):
        def check(event):
            who, n = event.data["who"], event.data["n"]
            if latest[kind][who] != n:
                disorder.append((kind, who, n))
            latest[kind][who] = n + 1

        return check

    for kind in ("inline", "thread"):
        latest[kind].clear()
        bus.register_event_handler(
            checker(kind), match="e", threaded=kind == "thread", capacity=10**6
        )
    bus.register_event_handler(windows.append, match=["short", "long"])

    def produce(who, n):
        if n % 2:
            slow_window.add(1.0)
        else:
            bus.record("short", 1.0)
        bus.emit("e", who=who, n=n)

    def in_thread(who):
        for n in range(each_thread):
            produce(who, n)

    async def in_task(who):
        for n in range(each_task):
            produce(who, n)
            if n % 100 == 0:
                await asyncio.sleep(0)

    async def main():
        async def passing(event): ...

        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8))
        visitors = []
        async with bus.running(drain_timeout=100):
            work = asyncio.gather(
                *(asyncio.to_thread(in_thread, who) for who in range(8)),
                *(in_task(who) for who in range(8, 108)),
            )
            while not work.done():
                for handler, threaded in ((id, False), (id, True), (passing, None)):
                    async with bus.register_event_handler(handler, threaded=threaded) as visitor:
                        await asyncio.sleep(0)
                    visitors.append(visitor)
            await work
        return visitors

    visitors = asyncio.run(main())
    assert bus.flush(100)
    expected = {who: each_thread if who < 8 else each_task for who in range(108)}
    assert (latest["inline"], latest["thread"], disorder) == (expected, expected, [])
    totals = Counter()
    for window in windows:
        totals[window.stat] += window.summary.count
    assert totals == {"short": 500_000, "long": 500_000}
    assert len(windows) > 2
    assert {(each.statistics().pending, each.statistics().failed) for each in visitors} == {(0, 0)}
