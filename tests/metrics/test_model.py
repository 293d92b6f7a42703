"""The core against a reference model that keeps every sample in a list."""

import contextlib
from collections import defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from asyncmon import Bus
from asyncmon.testing import capture, manual_clock

KEYS = st.tuples(st.sampled_from(["train/a", "train/b", "eval/c"]), st.sampled_from([None, 1, "x"]))
VALUES = st.integers(-5, 5)


def labels_of(label):
    return None if label is None else {"k": label}


def key_of(name, label):
    return name, None if label is None else str(label)


class Model:
    def __init__(self):
        self.now, self.length, self.last_step = 0, 10_000, None  # in milliseconds
        self.open, self.totals, self.closed = defaultdict(list), defaultdict(list), []

    def add(self, key, values):
        self.open[key] += values
        self.totals[key] += values

    def close(self, step, prefix=""):
        for key in [key for key in self.open if key[0].startswith(prefix)]:
            values = self.open.pop(key)
            self.closed.append((key, step, len(values), sum(values), values[-1]))

    def advance(self, milliseconds):
        before, self.now = self.now, self.now + milliseconds
        if self.length != "step" and before // self.length < self.now // self.length:
            self.close(self.last_step)


class Core(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.model, self.queued = contextlib.ExitStack(), Model(), []
        self.clock = self.stack.enter_context(manual_clock())
        self.bus = Bus()
        self.stack.enter_context(self.bus.register_event_handler(self.queued.append, threaded=True))
        self.inline = self.stack.enter_context(capture(bus=self.bus))

    def teardown(self):
        self.stack.close()

    @rule(key=KEYS, value=VALUES, times=st.sampled_from([1, 1, 1, 3, 300]))
    def record(self, key, value, times):
        for _ in range(times):
            self.bus.record(key[0], value, labels=labels_of(key[1]))
        self.model.add(key_of(*key), [value] * times)

    @rule(key=KEYS, values=st.lists(VALUES, min_size=1, max_size=3), times=st.sampled_from([1, 40]))
    def add_many(self, key, values, times):
        self.bus.get_stat(key[0], labels=labels_of(key[1])).add_many(values * times)
        self.model.add(key_of(*key), values * times)

    @rule(amount=st.integers(0, 5))
    def count(self, amount):
        self.bus.counter("train/tokens").inc(amount)
        self.model.add(("train/tokens", None), [amount])

    @rule(key=KEYS, seconds=st.integers(0, 3))
    def time(self, key, seconds):
        with self.bus.timer(key[0], labels=labels_of(key[1])):
            self.advance(seconds * 1000)
        self.model.add(key_of(*key), [seconds])

    @rule(milliseconds=st.sampled_from([1, 249, 250, 950, 1000, 9_950, 25_000]))
    def advance(self, milliseconds):
        self.clock.advance(milliseconds / 1000)
        self.model.advance(milliseconds)

    @rule(
        step=st.integers(0, 9),
        prefix=st.sampled_from(["", "train/"]),
        times=st.sampled_from([1, 12]),
    )
    def step(self, step, prefix, times):
        for _ in range(times):  # a series that stays idle is passed over, and must come back
            self.bus.step(step, match=f"{prefix}*")
        if not prefix:
            self.model.last_step = step
        if self.model.length == "step":
            self.model.close(step, prefix)

    @rule(length=st.sampled_from(["step", "step", 250, 1000, 10_000]))
    def configure(self, length):
        self.bus.configure(window_size=length if length == "step" else length / 1000)
        self.model.length = length

    @rule()
    def collect(self):
        found = {
            (each.name, each.labels.get("k")): (each.summary.count, each.summary.sum)
            for each in self.bus.collect()
        }
        assert found == {key: (len(each), sum(each)) for key, each in self.model.totals.items()}

    @invariant()
    def each_series_has_logged_the_models_windows_in_order(self):
        assert self.bus.flush(60)
        for events in (self.inline, self.queued):
            found = [
                (
                    (e.stat, e.labels.get("k")),
                    e.step,
                    e.summary.count,
                    e.summary.sum,
                    e.summary.last,
                )
                for e in events
            ]
            assert sorted(found, key=series) == sorted(self.model.closed, key=series)


def series(window):
    return str(window[0])


Core.TestCase.settings = settings(
    max_examples=60, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
TestCore = pytest.mark.filterwarnings("error")(Core.TestCase)
