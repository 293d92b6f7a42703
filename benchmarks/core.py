"""The cost of recording and logging, as ratios beside the peers in one process."""

import asyncio
import datetime
import statistics
import threading
import time
import timeit
from collections.abc import Callable
from typing import Any

import blinker
import numpy as np
import prometheus_client
import pyee
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from torch import monitor as torch_monitor

import asyncmon
from asyncmon._bus import core_of
from asyncmon.training import watchdog

Trial = Callable[[], float]  # runs the work many times, and gives nanoseconds for one

ROUNDS = 41
MINUTE = datetime.timedelta(minutes=1)
VALUES = np.random.default_rng(0).lognormal(size=1_000_000)


def trial(statement: str, count: int = 20_480, **names: Any) -> Trial:
    """`statement` for each of `count` different floats `v`, as CPU time with the collector on."""
    names["values"] = VALUES[:count].tolist()
    timer = timeit.Timer(
        f"for v in values:\n {statement}", "import gc; gc.enable()", time.process_time, names
    )
    return lambda: timer.timeit(1) / count * 1e9


def compare(work: str, ours: Trial, peer: str, theirs: Trial, target: float | None) -> None:
    """Alternate the two, so that noise hits both, and print the median of the rounds' ratios."""
    ours(), theirs()
    rounds = [(ours(), theirs()) for _ in range(ROUNDS)]
    ratio = statistics.median(mine / other for mine, other in rounds)
    mine, other = (statistics.median(column) for column in zip(*rounds, strict=True))
    verdict = (
        "" if target is None else f"at most {target}: {'met' if ratio <= target else 'MISSED'}"
    )
    print(f"{work:34}{mine:7.0f} ns   {peer:26}{other:7.0f} ns {ratio:6.2f}x  {verdict}")


def ignore(*args: object, **fields: object) -> None:
    pass


def samples() -> None:
    bus = asyncmon.Bus()
    quantiles = [asyncmon.MEAN, asyncmon.Aggregation.P50, asyncmon.Aggregation.P99]
    ours = asyncmon.Stat("x", quantiles, MINUTE, bus=bus)
    theirs = torch_monitor.Stat("x", [torch_monitor.MEAN], MINUTE)
    torch_add = trial("stat.add(v)", stat=theirs)
    compare("Stat.add", trial("stat.add(v)", stat=ours), "torch Stat.add", torch_add, 0.69)
    short = asyncmon.Stat("short", quantiles, 1.0, bus=bus)
    compare(
        "  in a 1 s window", trial("stat.add(v)", stat=short), "torch Stat.add", torch_add, None
    )

    for work, values in (("add_many, an array", VALUES), ("add_many, a list", VALUES.tolist())):
        whole = trial("stat.add_many(many)", 1, stat=ours, many=values)
        compare(work, lambda whole=whole: whole() / 1e6, "torch Stat.add", torch_add, 0.1)  # type: ignore[misc]

    record = trial("record('name', v)", record=bus.record)
    histogram = prometheus_client.Histogram("name", "", registry=None)
    compare("record", record, "prometheus observe", trial("h.observe(v)", h=histogram), 0.33)
    provider = MeterProvider(metric_readers=[InMemoryMetricReader()])
    otel = trial("h.record(v)", 4096, h=provider.get_meter("m").create_histogram("name"))
    compare("record", record, "OpenTelemetry record", otel, None)
    labelled = prometheus_client.Histogram("labelled", "", ["split", "task"], registry=None)
    compare(
        "  with two labels",
        trial("record('name', v, labels={'split': 'eval', 'task': 'qa'})", record=bus.record),
        "prometheus labels.observe",
        trial("h.labels(split='eval', task='qa').observe(v)", h=labelled),
        0.4,
    )


def counters_and_gauges() -> None:
    bus = asyncmon.Bus()
    counter, gauge = prometheus_client.Counter("c", ""), prometheus_client.Gauge("g", "")
    for work, statement, ours, theirs in (
        ("Counter.inc", "h.inc()", bus.counter("c"), counter),
        ("Gauge.set", "h.set(v)", bus.gauge("g"), gauge),
        ("Gauge.inc", "h.inc()", bus.gauge("g"), gauge),
    ):
        compare(work, trial(statement, h=ours), "prometheus", trial(statement, h=theirs), 0.6)


def timers() -> None:
    bus = asyncmon.Bus()
    theirs = trial("with counter.guard(): pass", counter=torch_monitor._WaitCounter("wait"))
    ours = {
        "with stat.time()": trial("with stat.time(): pass", stat=bus.get_stat("t")),
        "WaitCounter.guard()": trial("with c.guard(): pass", c=asyncmon.WaitCounter("w", bus=bus)),
    }

    async def watched() -> None:
        with watchdog(stall_after=600, blocked_after=600, bus=bus):
            for work, mine in ours.items():
                compare(f"{work}, watched", mine, "torch guard", theirs, 2.0)

    for work, mine in ours.items():
        compare(work, mine, "torch guard", theirs, 1.0)
    asyncio.run(watched())
    core_of(bus).watch_blocks(bus, "nesting")  # as `track` does
    with bus.timer("parent"):
        compare("  noting its parent", ours["with stat.time()"], "torch guard", theirs, 2.0)


def events() -> None:
    bus, emitter, signal = asyncmon.Bus(), pyee.EventEmitter(), blinker.Signal()
    bus.register_event_handler(lambda event: None, match="heard")
    emitter.on("heard", ignore)
    signal.connect(ignore)
    fields = "loss=v, epoch=3, split='train'"
    heard = trial(f"emit('heard', {fields})", emit=bus.emit)
    pyee_emit = trial(f"emit('heard', {fields})", emit=emitter.emit)
    handle = torch_monitor.register_event_handler(lambda event: None)
    torch_log = trial(
        "m.log_event(m.Event('heard', now(), {'loss': v, 'epoch': 3, 'split': 'train'}))",
        m=torch_monitor,
        now=datetime.datetime.now,
    )
    compare("emit, one inline handler", heard, "torch log_event", torch_log, 0.25)
    torch_monitor.unregister_event_handler(handle)
    compare("emit, one inline handler", heard, "pyee emit", pyee_emit, 0.7)
    blinker_send = trial(f"send(None, {fields})", send=signal.send)
    compare("emit, one inline handler", heard, "blinker send", blinker_send, None)
    unheard = trial(f"emit('unheard', {fields})", emit=bus.emit)
    compare("emit that nobody hears", unheard, "pyee emit", pyee_emit, 0.25)


async def hand_over(send: Callable[[int], object], receive: Callable[[], Any]) -> float:
    count = 20_000

    def produce() -> None:
        for n in range(count):
            send(n)

    producer = threading.Thread(target=produce)
    start = time.perf_counter_ns()
    producer.start()
    for _ in range(count):  # it ends only if nothing is dropped
        await receive()
    elapsed = time.perf_counter_ns() - start
    producer.join()
    return elapsed / count


def thread_to_task() -> None:
    async def ours() -> float:
        bus = asyncmon.Bus()
        async with bus.subscribe() as subscription:
            return await hand_over(lambda n: bus.emit("e", n=n), subscription.receive)

    async def theirs() -> float:
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[object]()
        return await hand_over(
            lambda n: loop.call_soon_threadsafe(queue.put_nowait, {"n": n}), queue.get
        )

    mine, other = (lambda: asyncio.run(ours())), (lambda: asyncio.run(theirs()))
    compare("thread to async subscriber", mine, "call_soon_threadsafe", other, 0.33)


def scaling() -> None:
    def trials(size: int) -> dict[str, Trial]:
        bus = asyncmon.Bus()
        for number in range(size * 1000):
            bus.record(f"stat{number}", 1.0)
        for number in range(size * 10):
            bus.register_event_handler(ignore, match=f"other{number}/*")
        bus.register_event_handler(ignore, match="heard")
        stepped = bus.get_stat("stepped", window_size="step")
        return {
            "record": trial("bus.record('x', v)", bus=bus),
            "timer": trial("with bus.timer('t'): pass", bus=bus),
            "emit": trial("bus.emit('heard', loss=v)", bus=bus),
            "step": trial("stat.add(v); bus.step(1)", 2048, bus=bus, stat=stepped),
        }

    small, large = trials(1), trials(10)
    for work in small:
        at_scale = f"{work}, 10,000 stats, 100 handlers"
        compare(at_scale, large[work], "1,000 stats, 10 handlers", small[work], None)
    record = asyncmon.Bus().record
    many, few = (trial("record('x', v)", count, record=record) for count in (204_800, 20_480))
    compare("record, 204,800 times", many, "20,480 times", few, None)


if __name__ == "__main__":
    for section in (samples, counters_and_gauges, timers, events, thread_to_task, scaling):
        section()
