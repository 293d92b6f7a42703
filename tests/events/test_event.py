import datetime as dt
import enum
import gc
import pathlib
import pickle
import uuid
import weakref

import numpy as np
import pytest
import structlog

from asyncmon import Event


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


class Opaque:
    def __repr__(self):
        return "<opaque " + "x" * 10_000 + ">"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (True, True),
        (None, None),
        (np.float32(0.5), 0.5),
        (np.float64(0.5), 0.5),
        (np.longdouble(0.5), 0.5),
        (np.int8(3), 3),
        (np.bool_(True), True),
        (np.array([2.0]), 2.0),
        (np.str_("a"), "a"),
        ((1, (2, 3)), [1, [2, 3]]),
        ({"a": (Colour.RED,)}, {"a": ["red"]}),
        (Level.HIGH, 3),
        (pathlib.PurePosixPath("/a/b"), "/a/b"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (dt.datetime(2030, 1, 2, 3, 4), "2030-01-02T03:04:00"),
        (KeyError(7), "KeyError: 7"),
        (b"caf\xc3\xa9 \xff", "café \\xff"),
    ],
)
def test_values_become_plain_ones(bus, events, given, kept):
    bus.emit("e", v=given)
    for value in (events[0].data["v"], Event("e", data={"v": given}).data["v"]):
        assert (value, type(value)) == (kept, type(kept))


def test_the_constructor_names_the_key_that_it_refuses():
    with pytest.raises(TypeError, match=r"data\['model'\].*cannot be logged; use bool"):
        Event("e", data={"ok": 1, "model": [object()]})
    with pytest.raises(TypeError, match="the key 1 is not a str"):
        Event("e", data={"table": {1: 2}})


def test_emit_keeps_a_short_repr_and_warns_once(bus, events, caplog):
    name = f"odd.{uuid.uuid4()}"
    for _ in range(3):
        bus.emit(name, thing=[1, Opaque()])
    assert events[2].data["thing"][0] == 1
    assert events[2].data["thing"][1].startswith("<opaque xxx")
    assert len(events[2].data["thing"][1]) <= 200
    assert ["'thing'" in message for message in caplog.messages] == [True]


def test_emit_survives_values_whose_methods_raise(bus, events):
    class Hostile(Exception):
        def __str__(self):
            raise RuntimeError

        __repr__ = __str__

    bus.emit("e", error=Hostile(), fine=1)
    assert "Hostile" in events[0].data["error"]
    assert events[0].data["fine"] == 1


def cycle():
    items = []
    items.append(items)
    return items


def shared_many_times():
    items = [0]
    for _ in range(30):
        items = [items, items]
    return items


@pytest.mark.parametrize(
    "make", [cycle, shared_many_times, lambda: [0] * 100_001, lambda: "x" * (2**20 + 1)]
)
def test_a_payload_past_a_limit_is_refused_or_cut(bus, events, make):
    with pytest.raises(ValueError, match=r"data\['big'\]"):
        Event("e", data={"big": make()})
    bus.emit("e", big=make())
    assert len(events[0].data["big"]) <= 1000


def test_fields_past_the_limit_are_counted(bus, events):
    bus.emit("e", **{f"f{i}": i for i in range(10_007)})
    assert events[0].data["asyncmon.omitted_fields"] == 7


def test_data_is_captured_when_logged(bus, paused):
    bus.register_event_handler(paused)
    items = [1]
    bus.emit("e", items=items)
    reused = Event("e", data={"items": items})
    bus.log_event(reused)
    items.append(2)
    reused.data["items"].append(3)
    bus.log_event(reused)
    paused.resume.set()
    assert bus.flush(60)
    assert [event.data["items"] for event in paused.seen] == [[1], [1], [1, 3]]


def test_context_is_captured_when_logged(bus, paused):
    bus.register_event_handler(paused)
    reused = Event("e")
    for number in (1, 2):
        with structlog.contextvars.bound_contextvars(id=np.int64(number)):
            bus.emit("e")
            bus.log_event(reused)
    paused.resume.set()
    assert bus.flush(60)
    assert [event.context for event in paused.seen] == [{"id": 1}] * 2 + [{"id": 2}] * 2


def test_a_forwarded_event_keeps_its_step_and_context(bus, events):
    source = type(bus)()
    source.step(4)
    source.register_event_handler(bus.log_event, threaded=True)
    with structlog.contextvars.bound_contextvars(id=1):
        source.emit("e")
    assert source.flush(60)
    assert (events[0].step, events[0].context) == (4, {"id": 1})


def test_a_logged_tensor_keeps_no_graph(bus, events):
    torch = pytest.importorskip("torch")
    weights = torch.ones(3, requires_grad=True)
    loss = (weights * 2).sum()
    alive = weakref.ref(weights)
    bus.emit("e", loss=loss)
    bus.record("loss", loss)
    del weights, loss
    gc.collect()
    assert alive() is None
    assert events[0].data == {"loss": 6.0}


def test_the_step_is_its_own_field_or_else_the_last_one_ended(bus, events):
    bus.emit("e")
    bus.step(10)
    bus.step(8, match="eval/*")
    bus.emit("e")
    bus.emit("e", step=3)
    bus.emit("e", step="warm-up")
    assert [event.step for event in events] == [None, 10, 3, 10]


def test_an_event_pickles_with_its_context_and_step(bus, events):
    bus.step(2)
    with structlog.contextvars.bound_contextvars(run="a"):
        bus.emit("e", items=[1])
    twin = pickle.loads(pickle.dumps(events[0]))
    assert (twin.name, twin.data, twin.step) == ("e", {"items": [1]}, 2)
    assert (twin.context, twin.time_ns) == ({"run": "a"}, events[0].time_ns)


def test_the_timestamp_and_time_ns_agree():
    event = Event("e", dt.datetime(2030, 1, 1, 0, 0, 0, 123456, dt.UTC))
    assert event.time_ns == 1_893_456_000_123_456_000
    event.time_ns += 10**9
    assert event.timestamp.astimezone(dt.UTC).second == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda bus: bus.emit(3), TypeError, "name must be a str, not 3"),
        (lambda bus: bus.emit(["a"]), TypeError, r"name must be a str, not \['a'\]"),
        (lambda bus: bus.emit("x" * 5000), ValueError, "too long"),
        (lambda bus: bus.log_event("e"), TypeError, "takes an Event, not 'e'; or use emit"),
        (lambda bus: Event("e", 3.0), TypeError, "timestamp must be a datetime, not 3.0"),
        (lambda bus: Event("e", data=[1]), TypeError, "data must be a mapping"),
        (lambda bus: bus.register_event_handler(3), TypeError, "a handler is a function.*not 3"),
        (lambda bus: bus.register_event_handler(dict), TypeError, "a handler is a function"),
        (lambda bus: bus.register_event_handler(id, overflow="block"), ValueError, "not 'block'"),
        (lambda bus: bus.register_event_handler(id, capacity=0), ValueError, "1 or more, not 0"),
        (lambda bus: bus.register_event_handler(id, match=3), TypeError, "match must be a glob"),
        (lambda bus: bus.register_event_handler(id, match=[]), ValueError, "matches nothing"),
        (lambda bus: bus.register_event_handler(bus.aemit, threaded=True), ValueError, "is async"),
        (lambda bus: bus.unregister_event_handler(id), TypeError, "pass the handle"),
        (lambda bus: bus.subscribe(capacity=1.5), TypeError, "capacity must be an int, not 1.5"),
        (lambda bus: bus.flush(-1), ValueError, "0 seconds or more, not -1"),
        (lambda bus: bus.running("5"), TypeError, "drain_timeout must be seconds"),
    ],
)
def test_bad_input_is_named(bus, call, error, message):
    with pytest.raises(error, match=message):
        call(bus)
