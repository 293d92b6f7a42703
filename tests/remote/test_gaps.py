"""A frame that never arrives is counted, and one that is only late is not."""

import random

import pytest

import asyncmon
from asyncmon.remote import Outbox, _absorb, absorb
from asyncmon.sinks import JsonlSink, PrometheusCollector, read_events


def frames_of(count):
    outbox = Outbox(bus=asyncmon.Bus())
    return [outbox.take() for _ in range(count)]


def dropped(bus):
    return sum(series.summary.count for series in bus.collect() if series.name.endswith("dropped"))


@pytest.mark.parametrize("seed", range(10))
def test_whatever_the_order_exactly_the_missing_frames_count_once(bus, clock, seed):
    logged = []
    bus.register_event_handler(lambda event: logged.append(event.data), match="asyncmon.dropped")
    chance = random.Random(seed)
    *frames, last = frames_of(40)
    arriving = [*chance.sample(frames, len(frames) - seed), last] * 2
    chance.shuffle(arriving)
    for frame in arriving:
        absorb(frame, bus=bus)
        clock.advance(0.5)
    assert dropped(bus) == seed
    for _ in range(3):
        clock.advance(30)
    assert dropped(bus) == seed
    bus.flush()
    assert logged == [{"handler": "remote.absorb", "count": seed}] * bool(seed)


def test_a_scrape_shows_a_gap_only_once_it_can_no_longer_close(bus, clock):
    client = pytest.importorskip("prometheus_client")
    registry = client.CollectorRegistry()
    registry.register(PrometheusCollector(bus=bus))

    def scraped():
        labels = {"handler": "remote.absorb"}
        return registry.get_sample_value("asyncmon_dropped_events_total", labels)

    late, too_late, last = frames_of(3)
    absorb(last, bus=bus)
    clock.advance(30)
    assert (dropped(bus), scraped()) == (2, None)
    absorb(late, bus=bus)
    clock.advance(30)
    absorb(too_late, bus=bus)
    assert (dropped(bus), scraped()) == (1, 1)


def test_a_restarted_driver_counts_from_the_first_frame_that_it_gets(clock):
    frames = frames_of(8)
    clock.advance(1)
    driver = asyncmon.Bus()
    for number in (4, 3, 5, 7):
        absorb(frames[number], bus=driver)
    assert dropped(driver) == 1


def test_a_sender_that_was_forgotten_has_no_gap_when_it_returns(bus, clock, monkeypatch):
    monkeypatch.setattr(_absorb, "MAX_SOURCES", 1)
    first, second = frames_of(2)
    clock.advance(1)
    for frame in (first, *frames_of(1), second):
        absorb(frame, bus=bus)
    assert dropped(bus) == 0


def test_a_driver_does_not_miss_the_frames_of_another_drivers_outbox(bus):
    actor = asyncmon.Bus()
    with Outbox(bus=actor) as ours, Outbox(bus=actor) as theirs:
        for _ in range(3):
            theirs.take()
            absorb(ours.take(), bus=bus)
    assert dropped(bus) == 0


def test_a_gap_shows_where_each_task_has_an_outbox_of_its_own(bus):
    actor = asyncmon.Bus()
    for task in range(3):
        with Outbox(bus=actor) as outbox:
            pass
        frame = outbox.take()
        if task != 1:
            absorb(frame, bus=bus)
    assert dropped(bus) == 1


def test_a_run_that_ends_with_a_gap_has_a_finding(run_python):
    done = run_python("""
        import asyncmon as mon
        from asyncmon import runs
        from asyncmon.remote import Outbox, absorb
        outbox = Outbox(bus=mon.Bus())
        for folder, order in [("late", (0, 2, 1)), ("lost", (0, 2))]:
            with mon.track(folder):
                frames = [outbox.take() for _ in range(3)]
                for number in order:
                    absorb(frames[number])
            print(["1 frame of another" in x.message for x in runs.load(folder).findings])
    """)
    assert done.stdout == "[]\n[True]\n"


@pytest.mark.parametrize(
    ("before_fork", "in_child"),
    [
        ("pass", "outbox = Outbox(match='sent*')"),
        ("outbox = Outbox(match='sent*')", "pass"),
        ("outbox = Outbox(match='sent*'); outbox.take()", "outbox.take()"),
    ],
)
def test_a_forked_actor_beside_a_shared_dir_counts_once(run_python, before_fork, in_child):
    pytest.importorskip("prometheus_client")
    done = run_python(f"""
        import multiprocessing, prometheus_client, asyncmon as mon
        from asyncmon.remote import Outbox, absorb
        from asyncmon.sinks import PrometheusCollector
        registry = prometheus_client.CollectorRegistry()
        registry.register(collector := PrometheusCollector(shared_dir="shared"))
        {before_fork}
        def act(pipe):
            mon.counter("sent").inc(1)
            {in_child}
            mon.counter("sent").inc(100)
            mon.counter("kept").inc(7)
            mon.gauge("sent_level").set(5)
            collector.flush()
            pipe.send(outbox.take())
            pipe.recv()
            mon.counter("sent").inc(10)
            outbox.close()
            mon.counter("sent").inc(1000)
            pipe.send(outbox.take())
        def scraped(name):
            return registry.get_sample_value("asyncmon_" + name)
        ours, theirs = multiprocessing.Pipe()
        actor = multiprocessing.get_context("fork").Process(target=act, args=(theirs,))
        actor.start()
        absorb(ours.recv())
        print(scraped("sent_level"))
        ours.send(None)
        absorb(ours.recv())
        actor.join()
        print(scraped("sent_total"), scraped("kept_total"))
    """)
    assert done.stdout.split() == ["5.0", "1111.0", "7.0"]


def test_a_log_that_is_unregistered_with_a_gap_open_tells_of_it(bus, tmp_path):
    with bus.register_event_handler(JsonlSink(tmp_path / "log.jsonl")):
        absorb(frames_of(3)[-1], bus=bus)
    [loss] = read_events(tmp_path / "log.jsonl")
    assert loss.data == {"handler": "remote.absorb", "count": 2}
