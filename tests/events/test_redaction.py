"""With `configure(redact=...)`, a secret reaches no handler, whichever way it is logged."""

import argparse
import collections
import dataclasses
import decimal
import enum
import io
import pickle
import types
import uuid

import pytest
import structlog
from structlog.contextvars import bound_contextvars, get_contextvars, merge_contextvars

import asyncmon as mon
from asyncmon import remote
from asyncmon.sinks import ChromeTraceSink, EventProcessor, JsonlSink, StructlogSink
from asyncmon.testing import capture

SECRET = "hunter" + "2"  # in no line of source, as stacks and tracebacks quote those
HIDDEN = "[redacted]"

Login = collections.namedtuple("Login", "user password host")
Header = collections.namedtuple("Header", "name value")
Key = enum.Enum("Key", {"PASSWORD": 1, "CREDENTIAL": "password"})


@dataclasses.dataclass
class Settings:
    password: str


class Opaque:
    def __repr__(self):
        return f"Opaque(password={SECRET})"


@pytest.fixture(autouse=True)
def _redacting(bus):
    bus.configure(redact=["password", "*token*"])


def shown(events):
    assert SECRET.encode() not in pickle.dumps(list(events))
    return [each.data for each in events]


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        ({"a": [{"PassWord": SECRET, "b": 1}]}, {"a": [{"PassWord": HIDDEN, "b": 1}]}),
        ({"X-Token\n": {"inner": SECRET}}, {"X-Token\n": HIDDEN}),
        (types.MappingProxyType({"password": SECRET}), {"password": HIDDEN}),
        ({b"password": SECRET}, {"b'password'": HIDDEN}),
        ({("db", "password"): SECRET}, {"('db', 'password')": HIDDEN}),
        (dict.fromkeys(Key, SECRET), dict.fromkeys(map(repr, Key), HIDDEN)),
        ([(b"x-token", SECRET.encode()), (b"a", b"b")], [["x-token", HIDDEN], ["a", "b"]]),
        (Login("me", SECRET, "db"), ["me", HIDDEN, "db"]),
        ([Header("x-token", SECRET)], [["x-token", HIDDEN]]),
        (Settings(SECRET), "<Settings>"),
        ([types.SimpleNamespace(password=SECRET)], ["<SimpleNamespace>"]),
        ({("password", SECRET)}, "<set>"),
        ({Login("me", SECRET, "db"): 1}, {"<Login>": 1}),
        ([{"password": SECRET}] * 100_001, "<list>"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_secret_is_hidden_in_any_container_in_data_and_context(bus, events, caplog, value, kept):
    with bound_contextvars(value=value):
        bus.emit(f"e{id(value)}", value=value)
    assert shown(events) == [events[0].context] == [{"value": kept}]
    assert SECRET not in caplog.text


def test_what_is_no_secret_is_logged_as_without_redaction(bus, events):
    data = {"counts": {1: 2, 3: 4, uuid.uuid4(): 5}, "price": decimal.Decimal("1.5"), "p": ("a", 1)}
    bus.emit("e", **data)
    bus.configure(redact=[])
    bus.emit("e", **data)
    assert events[0].data == events[1].data


@pytest.mark.anyio
async def test_every_way_to_log_is_covered_and_the_callers_objects_stay_whole(bus, events):
    data = {"password": SECRET, "nested": {"api_token": SECRET}}
    event, forwarded = mon.Event("e", data=data), mon.Event("e", data=data)
    forwarded.context = {"token": SECRET}
    with bound_contextvars(token=SECRET):
        bus.emit("e", **data)
        await bus.aemit("e", **data)
        bus.log_event(event)
        bus.emit("plain", password=SECRET)
    bus.log_event(forwarded)
    hidden = {"password": HIDDEN, "nested": {"api_token": HIDDEN}}
    assert shown(events) == [hidden, hidden, hidden, {"password": HIDDEN}, hidden]
    assert [each.context for each in events] == [{"token": HIDDEN}] * 5
    assert event.data == data == {"password": SECRET, "nested": {"api_token": SECRET}}


def test_an_object_that_is_put_into_an_events_data_shows_no_fields(bus, events):
    event = mon.Event("e")
    event.data["settings"] = Settings(SECRET)
    bus.log_event(event)
    assert shown(events) == [{"settings": "<Settings>"}]


def test_spans_stalls_and_steps_hide_their_context_and_labels(bus, clock):
    names = ["asyncmon.stall", "asyncmon.stall.end", "asyncmon.span", "asyncmon.step"]
    with capture(names, bus=bus) as events, bound_contextvars(token=SECRET, id=1):
        with mon.watchdog(1, None, bus=bus), bus.timer("t", labels={"password": SECRET}):
            clock.advance(2)
            [flight] = mon.in_flight(bus=bus)
        bus.step(0)
        assert bus.flush(None)
    assert sorted(each.name for each in events) == sorted(names)
    assert [each["labels"] for each in shown(events)[:3]] == [{"password": HIDDEN}] * 3
    assert [each.context for each in [*events, flight]] == [{"token": HIDDEN, "id": 1}] * 5


def test_a_report_from_a_worker_that_does_not_redact_is_redacted_on_arrival(bus, clock):
    worker = mon.Bus()
    outbox = remote.Outbox(bus=worker)
    with bound_contextvars(token=SECRET), mon.watchdog(1, None, bus=worker), worker.timer("t"):
        clock.advance(2)
    assert worker.flush(None)
    with capture("asyncmon.stall", bus=bus) as events:
        remote.absorb(outbox.take(), bus=bus)
        assert bus.flush(None)
    outbox.close()
    assert (len(shown(events)), events[0].context) == (1, {"token": HIDDEN})


def test_a_stat_whose_name_matches_is_no_secret(bus, events):
    bus.configure(window_size="step")
    bus.record("tokens", 3)
    bus.step(0)
    bus.log_event(events[0])
    assert [each.data["tokens.mean"] for each in events] == [3, 3]


def test_a_log_call_is_redacted_on_its_way_to_events_and_labels(bus, events):
    bus.configure(window_size="step")
    entry = {"event": "e", "password": SECRET, "settings": Settings(SECRET), "token": SECRET}
    with bound_contextvars(token=SECRET):
        EventProcessor(count="lines", labels=["token"], bus=bus)(None, "info", entry)
    bus.step(0)
    assert shown(events)[0]["settings"] == "<Settings>"
    assert events[0].context == events[1].labels == {"token": HIDDEN}


@pytest.mark.parametrize("threaded", [False, True])
def test_no_sink_writes_it_even_if_a_processor_merges_the_context_again(bus, tmp_path, threaded):
    def merge_again(logger, method, entry):
        return entry | {"again": get_contextvars(), "merged": merge_contextvars(None, "", {})}

    chain = [merge_contextvars, merge_again, structlog.processors.JSONRenderer()]
    logger = structlog.wrap_logger(structlog.PrintLogger(out := io.StringIO()), chain)
    everything = ["*", "asyncmon.span"]
    bus.configure(window_size="step")
    with (
        bus.register_event_handler(StructlogSink(logger), match=everything, threaded=threaded),
        bus.register_event_handler(JsonlSink(tmp_path / "log"), match=everything),
        bus.register_event_handler(ChromeTraceSink(tmp_path / "trace")),
        bound_contextvars(token=SECRET, db={"password": SECRET}),
    ):
        with bus.timer("t"):
            bus.emit("e", password=SECRET, exc_info=OSError())
            bus.log_event(mon.Event("e"))
        bus.step(0)
    for text in [out.getvalue(), *(each.read_text() for each in tmp_path.iterdir())]:
        assert (HIDDEN in text, SECRET in text) == (True, False)


def test_new_globs_replace_the_old_and_bad_ones_change_nothing(bus, events):
    bus.configure(redact="key")
    bus.configure(window_size=5)
    with pytest.raises(TypeError, match="redact"):
        bus.configure(redact=["a", 3])
    bus.emit("e", key=1, password=2, a=3)
    assert shown(events) == [{"key": HIDDEN, "password": 2, "a": 3}]


@pytest.mark.parametrize(
    "config",
    [
        {"db": [{"Password": SECRET}], "headers": [("x-token", SECRET)]},
        argparse.Namespace(hf_token=SECRET, db=Settings(SECRET), other=Opaque()),
        Settings(SECRET),
        {"db": Login("me", SECRET, "db")},
        {"headers": {b"password": SECRET}},
    ],
    ids=["dict", "namespace", "dataclass", "named tuple", "bytes key"],
)
def test_a_runs_config_and_context_are_redacted_in_its_log(tmp_path, config):
    mon.configure(redact=["password", "*token*"])
    try:
        with bound_contextvars(token=SECRET), mon.track(tmp_path, config=config):
            pass
    finally:
        mon.configure(redact=[])
    [text] = [each.read_text() for each in tmp_path.glob("*.jsonl")]
    assert (HIDDEN in text, SECRET in text) == (True, False)
