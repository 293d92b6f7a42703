import contextvars
import io
import json
import logging
import logging.handlers
import math
from datetime import UTC, datetime, timedelta

import pytest
import structlog
from structlog.processors import JSONRenderer, MaybeTimeStamper, TimeStamper, add_log_level
from structlog.stdlib import ProcessorFormatter

import asyncmon as mon
from asyncmon.sinks import EventProcessor, StructlogSink

THEN = datetime(2020, 1, 2, 3, 4, 5, 6, UTC)


@pytest.fixture
def out():
    yield io.StringIO()
    structlog.reset_defaults()


@pytest.fixture
def configure(out):
    def use(*chain):
        factory = structlog.PrintLoggerFactory(out)
        structlog.configure(chain, logger_factory=factory, cache_logger_on_first_use=True)

    return use


@pytest.fixture
def standard(out):
    """Send structlog and `logging` through one chain, into two handlers. One writes to `out`."""
    root, handlers = logging.getLogger(), [logging.StreamHandler(x) for x in (out, io.StringIO())]

    def use(*shared):
        chain = [*shared, ProcessorFormatter.wrap_for_formatter]
        structlog.configure(chain, logger_factory=structlog.stdlib.LoggerFactory())
        for each in handlers:
            each.setFormatter(ProcessorFormatter(JSONRenderer(), foreign_pre_chain=shared))
            root.addHandler(each)

    yield use
    for each in handlers:
        root.removeHandler(each)


def entries(out):
    return [json.loads(line, parse_constant=pytest.fail) for line in out.getvalue().splitlines()]


@pytest.mark.parametrize(
    ("stampers", "expected"),
    [
        ([], "2020-01-02T03:04:05.000006Z"),
        ([TimeStamper("iso")], "2020-01-02T03:04:05.000006Z"),
        ([TimeStamper()], THEN.timestamp()),
        ([MaybeTimeStamper("%Y/%H")], "2020/03"),
    ],
)
def test_an_entry_has_the_events_time_and_context(bus, configure, out, stampers, expected):
    configure(structlog.contextvars.merge_contextvars, *stampers, JSONRenderer())
    with bus.register_event_handler(StructlogSink()), structlog.contextvars.bound_contextvars(id=1):
        bus.log_event(mon.Event("e", THEN, {"a": 2}))
        structlog.contextvars.bind_contextvars(id=2)
    structlog.get_logger().info("own")
    ours, own = entries(out)
    assert ours == {"event": "e", "a": 2, "id": 1, "timestamp": expected}
    assert own.get("timestamp") != expected


def test_colliding_and_nonfinite_fields_are_recoverable(bus, configure, out):
    configure(add_log_level, structlog.processors.format_exc_info, JSONRenderer())
    data = {"event": 1, "event_": 2, "level": 3, "self": 4, "exc_info": 5, "id": [math.nan]}
    with bus.register_event_handler(StructlogSink()), structlog.contextvars.bound_contextvars(id=6):
        bus.emit("a\n\x1b", **data)
    [entry] = entries(out)
    del entry["timestamp"]
    renamed = {"event_": 1, "event__": 2, "level_": 3, "self_": 4, "exc_info_": 5, "id_": 6}
    assert entry == {"event": "a\n\x1b", "level": "info", "id": ["NaN"]} | renamed


def test_levels_follow_what_happened(bus, configure, out):
    configure(add_log_level, JSONRenderer())
    with bus.register_event_handler(StructlogSink(level="debug")):
        bus.emit("usual")
        bus.emit("asyncmon.stall")
        bus.emit("bench.finish", status="failed")
        bus.emit("own", level="CRITICAL")
        bus.get_stat("loss", window_size="step").add(math.nan)
        bus.step(0)
    with bus.register_event_handler(StructlogSink(level=lambda event: event.data["want"])):
        bus.emit("asyncmon.stall", want="error")
        bus.emit("asyncmon.stall", want=None)
    levels = " ".join(each["level"] for each in entries(out))
    assert levels == "debug warning error critical warning error warning"


def test_labelled_windows_are_told_apart(bus, configure, out):
    configure(JSONRenderer())
    bus.configure(window_size="step")
    with bus.register_event_handler(StructlogSink()):
        bus.record("loss", 1, labels={"split": "a"})
        bus.record("loss", 2, labels={"split": "b"})
        bus.step(5)
    found = [(each["labels"], each["loss.mean"], each["step"]) for each in entries(out)]
    assert found == [({"split": "a"}, 1, 5), ({"split": "b"}, 2, 5)]


def test_the_console_gets_one_line_and_no_escape_code(bus, configure, out):
    configure(structlog.dev.ConsoleRenderer(colors=False))
    with bus.register_event_handler(StructlogSink()):
        bus.emit("a\n\x1b[2J", **{"k\x1b": "\x1b損\udc80", "stack": "x\n\x1b", "n": ["\x1b"]})
    assert out.getvalue().removesuffix("\n").isprintable()
    assert r"k\x1b=\x1b損\udc80" in out.getvalue()


def test_the_console_shows_a_stalls_stack_line_by_line(bus, configure, out):
    configure(structlog.dev.ConsoleRenderer(colors=False))
    with bus.register_event_handler(StructlogSink()):
        bus.emit("asyncmon.stall", stack="outer\ninner\x1b")
    assert out.getvalue().splitlines()[1:] == ["outer", r"inner\x1b"]


def through_logging(out, *renderers):
    logger = logging.Logger("private")
    for renderer in renderers:
        logger.addHandler(handler := logging.StreamHandler(out))
        handler.setFormatter(ProcessorFormatter(renderer))
    chain = [ProcessorFormatter.wrap_for_formatter]
    return structlog.wrap_logger(logger, chain, structlog.stdlib.BoundLogger)


def directly(out, *chain):
    return structlog.wrap_logger(structlog.PrintLogger(out), chain)


WINDOW = mon.StatEvent(
    "a.b", mon.Summary.of([0, 0, 1]), [mon.MEAN, mon.COUNT], start_ns=0, end_ns=0
)
FINISH = mon.Event("bench.finish", THEN, {"p50": 1 / 3, "error": None, "latency": {"count": 1}})


@pytest.mark.parametrize("route", [directly, through_logging])
def test_a_console_gets_the_short_form_of_windows_and_benchmarks(out, route):
    sink = StructlogSink(route(out, structlog.dev.ConsoleRenderer(colors=False)))
    for event in (WINDOW, FINISH, mon.Event("own", data={"x": 1 / 3, "y": None})):
        sink(event)
    assert [line.split()[1:] for line in out.getvalue().splitlines()] == [
        ["a.b", "count=3", "mean=0.333333"],
        ["bench.finish", "p50=0.333333"],
        ["own", "x=0.3333333333333333", "y=None"],
    ]


def test_a_console_gets_the_users_own_bench_event_in_full(out):
    sink = StructlogSink(directly(out, structlog.dev.ConsoleRenderer(colors=False)))
    sink(mon.Event("bench.mine", data={"x": 1 / 3, "y": None}))
    assert out.getvalue().split()[1:] == ["bench.mine", "x=0.3333333333333333", "y=None"]


@pytest.mark.parametrize("route", [directly, through_logging])
def test_json_gets_names_numbers_and_text_unchanged(out, route):
    sink = StructlogSink(route(out, JSONRenderer()))
    for event in (WINDOW, FINISH, mon.Event("a\n", data={"text": "\t\x1b"})):
        sink(event)
    window, finish, odd = entries(out)
    assert (window["event"], window["stat"], window["a.b.mean"]) == (mon.STAT_EVENT, "a.b", 1 / 3)
    assert finish.items() >= FINISH.data.items()
    assert (odd["event"], odd["text"]) == ("a\n", "\t\x1b")


def test_json_beside_a_console_keeps_the_events_name(out):
    StructlogSink(through_logging(out, JSONRenderer(), structlog.dev.ConsoleRenderer()))(WINDOW)
    assert json.loads(out.getvalue().splitlines()[0])["event"] == mon.STAT_EVENT


def test_logfmt_takes_any_key_and_gets_no_escape_code(out):
    sink = StructlogSink(directly(out, structlog.processors.LogfmtRenderer()))
    sink(mon.Event("e", data={"a b": "x\n\x1b"}))
    assert r"a_b=x\n\x1b" in out.getvalue().split()


def test_only_a_field_that_would_be_lost_is_renamed(out):
    chain = add_log_level, structlog.processors.CallsiteParameterAdder(), JSONRenderer()
    StructlogSink(directly(out, *chain))(mon.Event("e", data={"filename": "a", "level": "error"}))
    [entry] = entries(out)
    assert (entry["filename_"], entry["level"], "level_" in entry) == ("a", "error", False)


def test_fields_reach_a_standard_record_whatever_their_names(bus, out, caplog):
    logger = structlog.wrap_logger(logging.getLogger("x"), [structlog.stdlib.render_to_log_kwargs])
    with bus.register_event_handler(StructlogSink(logger, level="error")):
        bus.emit("100%s", name="n", message="m", size=3)
    [record] = caplog.records
    assert (record.message, record.name_, record.message_, record.size) == ("100%s", "n", "m", 3)


def test_log_calls_become_events_and_quantiles_and_pass_unchanged(bus, events, configure, out):
    bus.configure(window_size="step")
    configure(EventProcessor(stats={"ms": "latency"}, labels=["route"], bus=bus), JSONRenderer())
    for ms in range(1, 101):
        structlog.get_logger().warn("request", ms=ms, route="/a")
    bus.step(0)
    first, *_, window = events
    assert (first.name, first.data) == ("request", {"level": "warning", "ms": 1, "route": "/a"})
    assert window.labels == {"route": "/a"}
    assert window.data["latency.p99"] == pytest.approx(99, rel=0.0055)
    assert entries(out)[0] == {"event": "request", "ms": 1, "route": "/a"}


def test_the_processor_never_raises_and_keeps_what_it_can(bus, events):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    bus.configure(window_size="step")
    processor = EventProcessor(stats=["bad", "good"], bus=bus)
    odd = {"event": 3, "bad": "slow", "good": 1, "x": range(2), "exc_info": OSError("no")}
    for entry in (odd, {"event": Unprintable()}, "rendered already"):
        assert processor(None, "info", entry) is entry
    [event] = events
    assert (event.data["x"], event.data["exception"]) == ("range(0, 2)", "OSError: no")
    assert {each.name: each.summary.count for each in bus.collect()}["good"] == 1


def test_a_timedelta_is_recorded_in_seconds(bus):
    EventProcessor(stats=["took"], bus=bus)(None, "info", {"took": timedelta(milliseconds=250)})
    assert [each.summary.sum for each in bus.collect()] == [0.25]


def test_log_lines_are_counted_by_their_labels_with_no_numeric_field(bus, events):
    processor = EventProcessor(count="lines", labels=["level", "event"], events=False, bus=bus)
    for method, message in [("info", "a"), ("info", "a"), ("exception", "b" * 5000)]:
        processor(None, method, {"event": message})
    assert [(each.kind, each.labels, each.value) for each in bus.collect()] == [
        ("counter", {"event": "a", "level": "info"}, 2),
        ("counter", {"event": "b" * 1000, "level": "error"}, 1),
    ]
    assert not events


def test_a_duration_is_a_timers_sample_in_seconds(bus, caplog):
    processor = EventProcessor(durations={"ms": "took"}, duration_unit="ms", labels=["r"], bus=bus)
    for value in (250, timedelta(seconds=1), -1, "slow", None):
        processor(None, "info", {"ms": value, "r": "/a"})
    [series] = bus.collect()
    assert (series.name, series.labels, series.kind) == ("took", {"r": "/a"}, "timer")
    assert (series.summary.count, series.summary.sum, series.unit) == (2, 1.25, "s")
    assert "log field 'ms' was skipped: a duration cannot be negative" in caplog.text


def test_an_object_in_a_log_call_brings_no_warning(bus, events, caplog):
    EventProcessor(bus=bus)(None, "info", {"event": "quiet", "request": range(2)})
    assert (events[0].data["request"], caplog.text) == ("range(0, 2)", "")


def test_a_record_is_one_event_even_if_a_second_handler_formats_it_later(bus, events, out):
    logger, handler = logging.Logger("private"), logging.StreamHandler(out)
    chain = [EventProcessor(bus=bus)]
    handler.setFormatter(ProcessorFormatter(JSONRenderer(), foreign_pre_chain=chain))
    logger.addHandler(handler)
    logger.addHandler(late := logging.handlers.MemoryHandler(10, target=handler))
    for name in "aab":
        logger.warning(name)
    late.close()
    assert (len(entries(out)), [each.name for each in events]) == (6, ["a", "a", "b"])


def test_a_task_that_a_handler_starts_is_still_heard(bus, events):
    processor, inherited = EventProcessor(bus=bus), []
    with bus.register_event_handler(lambda event: inherited.append(contextvars.copy_context())):
        processor(None, "info", {"event": "first"})
    inherited[0].run(processor, None, "info", {"event": "later"})
    assert [each.name for each in events] == ["first", "later"]


@pytest.mark.parametrize("threaded", [True, False])
def test_with_both_on_nothing_loops_or_doubles(bus, events, standard, out, threaded):
    bus.configure(window_size="step")
    standard(EventProcessor(stats=["n"], bus=bus))
    with bus.register_event_handler(StructlogSink(level="error"), threaded=threaded):
        structlog.get_logger().error("structlog", n=1)
        logging.getLogger("library").error("logging %d", 2)
        bus.emit("emit", n=3)
    expected = ["structlog", "logging 2", "emit", "torch.monitor.Stat"]
    assert [each["event"] for each in entries(out)] == [each.name for each in events] == expected
    assert events[1].data == {"level": "error", "logger": "library"}
    assert [each.summary.sum for each in bus.collect()] == [1]


def test_a_sinks_failure_does_not_feed_the_sink(bus, standard, out):
    def fail(event):
        raise OSError("broken")

    standard(EventProcessor(bus=bus))
    sink = StructlogSink(structlog.wrap_logger(None, [lambda *_: 1 / 0]))
    with bus.register_event_handler(sink) as first, bus.register_event_handler(fail) as second:
        bus.emit("one")
        assert bus.flush(None)
    assert first.statistics().accepted == first.statistics().failed == 1
    assert second.statistics().accepted == 1
    assert len(entries(out)) == 2


def test_bad_arguments_fail_at_the_call():
    with pytest.raises(ValueError, match="'loud'"):
        StructlogSink(level="loud")
    with pytest.raises(TypeError, match="get_logger"):
        StructlogSink(logging.getLogger())
    with pytest.raises(TypeError, match="stats must list"):
        EventProcessor(stats="ms")
    with pytest.raises(TypeError, match="durations must list"):
        EventProcessor(durations="ms")
    with pytest.raises(ValueError, match="not 'minutes'"):
        EventProcessor(duration_unit="minutes")
    with pytest.raises(TypeError, match="a counter's name"):
        EventProcessor(count=True)
    with pytest.raises(ValueError, match="'ms' is in two"):
        EventProcessor(stats=["ms"], durations=["ms"])


def test_a_console_shows_a_slow_requests_lines_and_timers_as_text(bus, configure, out):
    configure(add_log_level, structlog.dev.ConsoleRenderer(colors=False))
    line = {"file": "/app/shop.py", "line": 4, "function": "order", "callee": "db.get\x1b[2J"}
    timers = [
        {"path": ["http/request"], "count": 1, "total": 1.5},
        {"path": ["http/request", "db", "query"], "count": 3, "total": 1.25},
    ]
    with bus.register_event_handler(StructlogSink()):
        lines = [line | {"state": "awaiting", "seconds": 1.4}]
        bus.emit("asyncmon.request.slow", duration=1.5, others=0, lines=lines, timers=timers)
        bus.emit("asyncmon.request.slow", lines="mine")
    assert [" ".join(text.split("Z ")[-1].split()) for text in out.getvalue().splitlines()] == [
        "[warning ] asyncmon.request.slow duration=1.5",
        "1.40 s awaiting at shop.py:4 in order (db.get\\x1b[2J)",
        "1.25 s timer db > query, 3 times",
        "[warning ] asyncmon.request.slow lines=mine",
    ]
