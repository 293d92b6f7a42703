import pytest

from asyncmon.bench import ThroughputBenchmark


@pytest.fixture
def bench_of(bus):
    """A benchmark on the private bus, with one input for each value, or one empty input."""

    def make(model, *values, **options):
        bench = ThroughputBenchmark(model, bus=bus, **options)
        for args in [(value,) for value in values] or [()]:
            bench.add_input(*args)
        return bench

    return make


@pytest.fixture
def logged(events):
    """The data of the events with a name."""
    return lambda name: [event.data for event in events if event.name == name]


@pytest.fixture(params=["thread", "task"])
def as_model(request):
    """Turn a function into a model for each kind of caller that runs in this process."""

    def convert(function):
        async def model(*args):
            return function(*args)

        return function if request.param == "thread" else model

    return convert


@pytest.fixture
def virtual_time(monkeypatch, fake_real_time):
    """Time that passes only when a model spends it or a caller waits. For one thread caller."""
    from asyncmon.bench._callers.caller import SyncCaller

    class Time:
        ns = 10**12
        oversleep = 0.0

        def spend(self, seconds):
            self.ns += round(seconds * 1e9)

    def sleep_until(caller, due):
        if due > time.ns:
            time.ns = due
            time.spend(time.oversleep)

    time = Time()
    fake_real_time("asyncmon.bench", lambda: time.ns)
    monkeypatch.setattr(SyncCaller, "_sleep_until", sleep_until)
    return time
