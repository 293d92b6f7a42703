"""What crosses between structlog and events besides fields: context, traces and tracebacks."""

import asyncio
import contextvars
import functools
import gc
import io
import json
import logging
import weakref

import pytest
import structlog
from structlog.contextvars import bound_contextvars, get_contextvars, merge_contextvars
from structlog.processors import JSONRenderer, add_log_level, format_exc_info
from structlog.stdlib import ProcessorFormatter

from asyncmon.sinks import EventProcessor, StructlogSink


@pytest.fixture
def out():
    yield io.StringIO()
    structlog.reset_defaults()


def logger_to(out, *chain):
    return structlog.wrap_logger(structlog.PrintLogger(out), chain)


def entries(out):
    return [json.loads(line) for line in out.getvalue().splitlines()]


def mask(logger, method, entry):
    entry.pop("cookie", None)
    return entry | {"token": "***"} if "token" in entry else entry


@pytest.mark.parametrize("is_global", [False, True])
def test_what_a_processor_changed_or_removed_never_comes_back(bus, events, out, is_global):
    chain = [merge_contextvars, mask, EventProcessor(bus=bus), JSONRenderer()]
    if is_global:
        structlog.configure(chain)
    bus.step(7)
    with bound_contextvars(token="t", cookie="c", id=1):
        logger_to(out, *chain).info("e")
        assert get_contextvars() == {"token": "t", "cookie": "c", "id": 1}
    [event] = events
    assert (event.context, event.step) == ({"token": "***", "id": 1}, 7)
    assert event.data == {"level": "info", "token": "***", "id": 1}


def test_a_standard_record_is_masked_by_its_own_chain(bus, events, out):
    processor = EventProcessor(bus=bus)
    structlog.configure([processor, JSONRenderer()])
    logger, handler = logging.getLogger("masked"), logging.StreamHandler(out)
    chain = [merge_contextvars, mask, processor]
    handler.setFormatter(ProcessorFormatter(JSONRenderer(), foreign_pre_chain=chain))
    logger.addHandler(handler)
    with bound_contextvars(token="t", cookie="c"):
        logger.error("e")
    logger.removeHandler(handler)
    assert [each.context for each in events] == [{"token": "***"}]


def log_through(route, chain, out, **fields):
    if route == "global":
        structlog.configure(
            [*chain, JSONRenderer()], logger_factory=lambda: structlog.PrintLogger(out)
        )
        structlog.get_logger().info("e", **fields)
    elif route == "wrapped":
        logger_to(out, *chain, JSONRenderer()).info("e", **fields)
    elif route == "async":
        asyncio.run(logger_to(out, *chain, JSONRenderer()).ainfo("e", **fields))
    else:
        formatter = ProcessorFormatter(JSONRenderer(), foreign_pre_chain=chain)
        formatter.format(logging.makeLogRecord({"name": "x", "levelname": "INFO", "msg": "e"}))


ROUTES = ["global", "wrapped", "async", "formatter"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("ahead", [[], [add_log_level], [mask]])
def test_an_events_context_is_what_the_entry_holds_by_then(bus, events, out, route, ahead):
    processor = EventProcessor(bus=bus)
    with bound_contextvars(id=1):
        log_through(route, [*ahead, processor, merge_contextvars], out)
        log_through(route, [*ahead, merge_contextvars, processor], out)
    assert [event.context for event in events] == [{}, {"id": 1}]


def merge(logger, method, entry):
    return get_contextvars() | entry


class Merge:
    def __call__(self, logger, method, entry):
        return structlog.contextvars.merge_contextvars(logger, method, entry)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "merger",
    [merge_contextvars, merge, Merge(), functools.partial(merge), lambda *call: merge(*call)],
)
def test_the_only_variable_stays_removed_though_another_chain_has_no_mask(
    bus, events, out, route, merger
):
    processor = EventProcessor(bus=bus)
    structlog.configure([processor, JSONRenderer()])
    with bound_contextvars(cookie="c"):
        log_through(route, [merger, mask, processor], out)
    assert [each.context for each in events] == [{}]


def test_a_mask_holds_if_the_merge_or_the_whole_chain_is_out_of_sight(bus, events, out):
    processor = EventProcessor(bus=bus)
    with bound_contextvars(token="t", cookie="c"):
        log_through("wrapped", [lambda *call: merge(*call), mask, processor], out)
        processor(None, "info", mask(None, "info", merge(None, "info", {})))
    assert [each.context for each in events] == [{"token": "***"}] * 2


@pytest.mark.parametrize(
    ("ahead", "context"),
    [
        ([merge_contextvars], {"token": "[redacted]", "cookie": "[redacted]", "id": 2}),
        ([mask], {"token": "***", "id": 2}),
        ([merge_contextvars, mask], {"token": "***", "id": 2}),
    ],
)
def test_a_field_of_the_same_name_gets_no_variable_past_a_mask(bus, events, out, ahead, context):
    with bound_contextvars(token="t", cookie="c", id=1):
        log_through("wrapped", [*ahead, EventProcessor(bus=bus)], out, token="u", cookie="d", id=2)
    assert [each.context for each in events] == [context]


def test_renaming_a_context_variable_does_not_get_it_past_a_mask(bus, out):
    sink = StructlogSink(logger_to(out, merge_contextvars, mask, JSONRenderer()))
    with bus.register_event_handler(sink), bound_contextvars(token="t", cookie="c", id=1):
        bus.emit("e", token="u", cookie="d", id=2)
    [entry] = entries(out)
    del entry["timestamp"]
    assert entry == {"event": "e", "token": "***", "id": 2, "id_": 1}


def test_an_event_gets_the_trace_id_of_a_log_call_beside_it(bus, out):
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    from opentelemetry import trace

    def add_trace(logger, method, entry):
        return entry | {"trace_id": trace.get_current_span().get_span_context().trace_id}

    log = logger_to(out, add_trace, JSONRenderer())
    tracer = sdk.TracerProvider(shutdown_on_exit=False).get_tracer("test")
    with bus.register_event_handler(StructlogSink(log)):
        for name in "ab":
            with tracer.start_as_current_span(name):
                log.info(name)
                bus.emit(name)
    found = {(each["event"], each["trace_id"]) for each in entries(out)}
    assert (len(entries(out)), len(found), len({trace_id for _, trace_id in found})) == (4, 2, 2)


def test_a_window_belongs_to_no_request_and_a_processor_changes_no_context(bus, events, out):
    request = contextvars.ContextVar("request", default=None)

    def add_request(logger, method, entry):
        entry["request"] = request.get()
        request.set("changed")
        return entry

    bus.configure(window_size="step")
    request.set("a")
    sink = StructlogSink(logger_to(out, add_request, JSONRenderer()))
    with bus.register_event_handler(sink, threaded=False):
        bus.emit("e")
        bus.record("x", 1)
        bus.step(0)
    sink(events[0])
    assert [each["request"] for each in entries(out)] == ["a", None, "a"]
    assert request.get() == "a"


class Model:
    def fail(self):
        raise OSError("disk\x1b") from KeyError("cause")


@pytest.mark.parametrize("form", [lambda e: True, lambda e: e, lambda e: (0, e, e.__traceback__)])
def test_a_traceback_is_logged_as_structlog_renders_it_and_holds_no_frame(bus, events, out, form):
    log, model = logger_to(out, format_exc_info, JSONRenderer()), Model()
    with bus.register_event_handler(StructlogSink(log)):
        try:
            model.fail()
        except OSError as error:
            log.info("failed", exc_info=error)
            bus.emit("failed", exc_info=form(error))
    theirs, ours = entries(out)
    del ours["timestamp"]
    assert ours == theirs
    assert ours["exception"] == events[0].data["exception"]
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_a_console_shows_a_traceback_line_by_line_with_no_escape_code(bus, out):
    sink = StructlogSink(logger_to(out, structlog.dev.ConsoleRenderer(colors=False)))
    with pytest.raises(OSError, match="disk") as raised:
        Model().fail()
    with bus.register_event_handler(sink):
        bus.emit("failed", exc_info=raised.value)
    lines = out.getvalue().splitlines()
    assert ("Traceback (most recent call last):" in lines, lines[-1]) == (
        True,
        r"OSError: disk\x1b",
    )


def test_a_field_named_exception_is_not_taken_for_the_traceback(bus, out):
    with bus.register_event_handler(StructlogSink(logger_to(out, format_exc_info, JSONRenderer()))):
        bus.emit("failed", exc_info=OSError("no"), exception="mine")
    [entry] = entries(out)
    assert (entry["exc_info_"], entry["exception_"]) == ("OSError: no", "mine")


def test_a_blocked_loop_is_a_warning_with_its_stack_line_by_line(bus, out):
    log = logger_to(out, add_log_level, structlog.dev.ConsoleRenderer(colors=False))
    with bus.register_event_handler(StructlogSink(log)):
        bus.emit("asyncmon.loop.blocked", stack="outer\ninner")
    first, *stack = out.getvalue().splitlines()
    assert ("[warning" in first, stack) == (True, ["outer", "inner"])
