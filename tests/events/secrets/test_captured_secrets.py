"""What the library captures by itself holds no secret, with no setting made."""

import collections
import contextlib
import dataclasses
import io
import json
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import structlog
from structlog.contextvars import bound_contextvars, get_contextvars, merge_contextvars

import asyncmon as mon
from asyncmon import remote, runs
from asyncmon.bench import ThroughputBenchmark
from asyncmon.sinks import EventProcessor, JsonlSink, StructlogSink
from asyncmon.testing import capture

SECRET = "hunter" + "2"  # in no line of source, as stacks and tracebacks quote those
HIDDEN = "[redacted]"

Login = collections.namedtuple("Login", "user password")


@dataclasses.dataclass
class Settings:
    note: str = "a"
    password: str = SECRET


def stored(folder, config):
    with mon.track(folder, config=config):
        pass
    assert all(SECRET not in log.read_text() for log in folder.glob("*.jsonl"))
    return runs.load(folder).config


def test_the_trainers_arguments_lose_only_their_token(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = stored(tmp_path, transformers.TrainingArguments(tmp_path, hub_token=SECRET))
    assert [name for name, value in config.items() if HIDDEN in str(value)] == ["hub_token"]


def test_a_field_that_a_dataclass_hides_from_its_repr_is_masked(tmp_path):
    @dataclasses.dataclass
    class Config:
        url: str = f"https://example.com/{SECRET}/a"
        pin: str = dataclasses.field(default=SECRET, repr=False)

    assert stored(tmp_path, Config()) == {"url": f"https://example.com/{HIDDEN}/a", "pin": HIDDEN}


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        ({"headers": [(b"cookie", SECRET.encode())]}, {"headers": [["cookie", HIDDEN]]}),
        ({b"cookie": SECRET}, {"b'cookie'": HIDDEN}),
        (Login("me", SECRET), ["me", HIDDEN]),
        (Settings(), f"Settings(note='a', password='{HIDDEN}')"),
        (
            Settings("a" * 99, "b" * 200 + SECRET),
            f"Settings(note='{'a' * 99}', password='{HIDDEN}')",
        ),
    ],
    ids=["pairs", "bytes key", "named tuple", "repr", "repr that is cut"],
)
def test_a_context_variable_is_masked_and_a_field_is_not(bus, events, value, kept):
    with bound_contextvars(value=value, authorization=SECRET, id=7):
        bus.emit("e", password=SECRET)
        bus.log_event(mon.Event("e", data={"password": SECRET}))
    assert [event.context for event in events] == [
        {"value": kept, "authorization": HIDDEN, "id": 7}
    ] * 2
    assert [event.data for event in events] == [{"password": SECRET}] * 2


def test_stalls_spans_and_blocks_in_flight_show_no_secret(bus, clock):
    def wait(password):
        clock.advance(2)
        return mon.in_flight(bus=bus)

    with capture(["asyncmon.stall", "asyncmon.span"], bus=bus) as events:
        with (
            bound_contextvars(authorization=SECRET),
            mon.watchdog(1, None, bus=bus),
            bus.timer("t"),
        ):
            [flight] = wait(password="in the source")
        assert bus.flush(None)
    [stall] = [event for event in events if event.name == "asyncmon.stall"]
    assert [seen.context for seen in (*events, flight)] == [{"authorization": HIDDEN}] * 3
    assert f'wait(password="{HIDDEN}")' in flight.stack
    assert f'wait(password="{HIDDEN}")' in stall.data["stack"]


def test_a_report_from_a_process_that_does_not_mask_is_masked_on_arrival(bus, clock, monkeypatch):
    worker = mon.Bus()
    outbox = remote.Outbox(bus=worker)
    with monkeypatch.context() as unmasked:
        unmasked.setenv("ASYNCMON_MASK_SECRETS", "0")
        with bound_contextvars(token=SECRET), mon.watchdog(1, None, bus=worker), worker.timer("t"):
            clock.advance(2)  # password="in the source"
        assert worker.flush(None)
        frame = outbox.take()
    outbox.close()
    assert SECRET.encode() in frame
    with capture("asyncmon.stall", bus=bus) as events:
        remote.absorb(frame, bus=bus)
        assert bus.flush(None)
    assert events[0].context == {"token": HIDDEN}
    assert f'# password="{HIDDEN}"' in events[0].data["stack"]


def test_a_traceback_loses_the_value_of_a_context_variable_that_nobody_has_read(bus, events):
    with bound_contextvars(token=SECRET):
        bus.emit("failed", exc_info=OSError(f"{SECRET} was refused"))
    assert events[0].data == dict.fromkeys(
        ["exc_info", "exception"], f"OSError: {HIDDEN} was refused"
    )


def test_a_failed_command_is_named_without_its_token(tmp_path):
    with pytest.raises(subprocess.CalledProcessError, match=SECRET), mon.track(tmp_path):
        raise subprocess.CalledProcessError(1, ["tool", "--token", SECRET])
    [log] = tmp_path.glob("*.jsonl")
    assert SECRET not in log.read_text()
    assert f"['tool', '--token', '{HIDDEN}']" in log.read_text()


def test_a_long_error_is_masked_before_it_is_cut(tmp_path):
    with pytest.raises(OSError, match=SECRET), mon.track(tmp_path):
        raise OSError(f"password='{'a' * 30_000}{SECRET}'")
    [log] = tmp_path.glob("*.jsonl")
    assert SECRET not in log.read_text()


def test_the_digest_of_an_experiment_does_not_depend_on_a_secret(tmp_path, monkeypatch):
    def digest_of(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        folder = tmp_path / "".join(arguments)
        with capture("asyncmon.run.start") as starts, mon.track(folder):
            pass
        return starts[0].data["experiment"]

    assert digest_of("--token", "old") == digest_of("--token", "new") != digest_of("--lr", "1")


def test_a_context_that_is_read_late_is_redacted_as_its_own_bus_said(bus, events, tmp_path):
    with bound_contextvars(pin="1234"):
        bus.emit("e")
        bus.configure(redact=["pin"])
        bus.emit("e")
        bus.configure(redact=[])
    with contextlib.closing(JsonlSink(tmp_path / "log.jsonl")) as sink:
        sink.handle_batch(list(events))
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["context"]["pin"] for line in lines] == ["1234", HIDDEN]


def test_structlog_gets_no_secret_even_from_a_processor_that_reads_the_context(bus):
    chain = [
        lambda *call: call[2] | {"again": get_contextvars()},
        structlog.processors.JSONRenderer(),
    ]
    logger = structlog.wrap_logger(structlog.PrintLogger(out := io.StringIO()), chain)
    with bus.register_event_handler(StructlogSink(logger)), bound_contextvars(cookie=SECRET):
        bus.emit("e")
    assert out.getvalue().count(f'"cookie": "{HIDDEN}"') == 2


def test_a_log_calls_merged_context_and_error_are_masked_in_its_event_only(bus, events):
    bus.configure(window_size="step")
    processor = EventProcessor(count="lines", labels=["cookie"], bus=bus)
    with bound_contextvars(cookie=SECRET):
        entry = merge_contextvars(
            None, "", {"event": "e", "exc_info": OSError(SECRET), "token": "a"}
        )
        assert processor(None, "info", entry)["cookie"] == SECRET
    bus.step(0)
    assert SECRET.encode() not in pickle.dumps(list(events))
    assert events[0].context == events[1].labels == {"cookie": HIDDEN}
    assert (events[0].data["exception"], events[0].data["token"]) == (f"OSError: {HIDDEN}", "a")


def test_a_benchmarks_errors_are_masked(bus, events):
    def model():
        raise OSError(f"cannot reach postgres://bob:{SECRET}@db")

    benchmark = ThroughputBenchmark(model, bus=bus)
    benchmark.add_input()
    stats = benchmark.benchmark(1, 0, 2, on_error="count")
    told = repr([stats.to_dict(), *(event.data for event in events)])
    assert (f"bob:{HIDDEN}@db" in told, SECRET in told) == (True, False)


def test_our_warnings_quote_no_secret(bus, caplog):
    def handler(event):
        raise OSError(f"password={SECRET}")

    with bus.register_event_handler(handler):
        bus.emit("settings.loaded", settings=Settings())
    assert f"OSError: password={HIDDEN}" in caplog.text
    assert f"password='{HIDDEN}'" in caplog.text
    assert SECRET not in caplog.text


def test_redact_adds_to_the_default_and_its_values_become_known(bus, events):
    bus.configure(redact=["pin"])
    with bound_contextvars(pin=SECRET, cookie="c", id=7):
        bus.emit("failed", exc_info=OSError(SECRET))
    assert events[0].context == {"pin": HIDDEN, "cookie": HIDDEN, "id": 7}
    assert events[0].data["exception"] == f"OSError: {HIDDEN}"


def test_the_switch_turns_the_default_off_and_leaves_redact_on(bus, events, tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCMON_MASK_SECRETS", "0")
    bus.configure(redact=["pin"])
    with bound_contextvars(pin="p", cookie="c"):
        bus.emit("e")
    assert events[0].context == {"pin": HIDDEN, "cookie": "c"}
    assert stored(tmp_path, {"token": "t"}) == {"token": "t"}


@pytest.fixture
def omegaconf():
    return pytest.importorskip("omegaconf").OmegaConf


def test_a_hydra_config_is_stored_with_its_references_resolved(tmp_path, omegaconf):
    written = {"widths": [8, {"a": 4}], "resume": "???", "broken": "${absent}", "loop": "${loop}"}
    references = {"same": "${widths}", "model": {"name": "w${widths.0}", "from": "${resume}"}}
    config = omegaconf.create(written | references)
    model = {"name": "w8", "from": "${resume}"}
    assert stored(tmp_path / "a", config) == written | {"same": [8, {"a": 4}], "model": model}
    assert stored(tmp_path / "b", config.model) == model
    assert stored(tmp_path / "c", {"inner": config.widths}) == {"inner": [8, {"a": 4}]}


def test_a_part_of_a_hydra_config_is_resolved_wherever_it_stands(tmp_path, omegaconf):
    config = omegaconf.create({"n": 3, "layers": [{"size": "${n}"}], "a.b": {"size": "${n}"}})
    assert stored(tmp_path / "a", config.layers[0]) == {"size": 3}
    assert stored(tmp_path / "b", config["a.b"]) == {"size": 3}


def test_no_resolver_of_a_hydra_config_is_called(tmp_path, omegaconf, monkeypatch):
    monkeypatch.setenv("HARMLESS", SECRET)
    calls = []
    omegaconf.register_resolver("draw", lambda: calls.append(1))
    written = {"a": "${oc.env:HARMLESS}", "b": "x/${a}", "seed": "${draw:}", "c": "${password}"}
    try:
        config = stored(tmp_path, omegaconf.create(written | {"password": "pw"}))
    finally:
        omegaconf.clear_resolver("draw")
    assert (config, calls) == (written | {"password": HIDDEN}, [])


def test_a_variable_that_a_hydra_config_uses_as_a_secret_is_known(tmp_path, omegaconf, monkeypatch):
    monkeypatch.setenv("HARMLESS", SECRET)
    config = omegaconf.create({"password": "${oc.env:HARMLESS}", "note": f"try {SECRET}"})
    assert stored(tmp_path, config)["note"] == f"try {HIDDEN}"


def test_a_part_of_a_hydra_config_does_not_resolve_a_secret_section(tmp_path, omegaconf):
    config = omegaconf.create({"credentials": {"hf": "x"}, "model": {"a": "${credentials.hf}"}})
    assert stored(tmp_path, config.model) == {"a": "${credentials.hf}"}


def test_the_parts_of_a_hydra_config_share_one_copy_of_it(tmp_path, omegaconf, monkeypatch):
    config = omegaconf.create({"n": 3, "a": {"size": "${n}"}, "b": {"size": "${n}"}})
    create = mock.Mock(wraps=omegaconf.create)
    monkeypatch.setattr(omegaconf, "create", create)
    assert stored(tmp_path, dict(config)) == {"n": 3, "a": {"size": 3}, "b": {"size": 3}}
    assert create.call_count == 1
