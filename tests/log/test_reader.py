import gzip
import json
import math
from pathlib import Path

import pytest
import structlog

import asyncmon as mon
from asyncmon._log.plain_events import plain_events
from asyncmon._log.reader import parse_event
from asyncmon.sinks import read_events

SAMPLE = Path(__file__).parents[1] / "samples" / "events-v1.jsonl"
GOOD = b'{"asyncmon":1,"event":"good","time_ns":1}\n'


@pytest.fixture
def read(tmp_path):
    def read_bytes(content, **options):
        (tmp_path / "log").write_bytes(content)
        return list(read_events(tmp_path / "log", **options))

    return read_bytes


def test_the_sample_of_format_1_opens():
    start, single, timer, merged, odd = read_events(SAMPLE)
    assert (start.name, start.data, start.context) == ("start", {"lr": 0.1}, {"run": "r1"})
    assert start.timestamp.isoformat() == "2026-01-01T09:00:00+09:00"
    assert (single.step, single.labels, single.data) == (1, {"split": "train"}, {"loss.mean": 0.25})
    assert single.summary == mon.Summary.of([0.25])
    assert (timer.unit, timer.summary) == ("s", mon.Summary.of([1, 2, math.nan]))
    assert (merged.merged, merged.slowest_rank, merged.summary.mean) == (True, 3, 2.0)
    assert odd.data == {"loss": math.inf, "event": "損失\n"}


@pytest.mark.parametrize(
    "change",
    [
        gzip.compress,
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\n \n\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(b'"asyncmon":1', b'"asyncmon":1.0'),
        lambda text: gzip.compress(text.decode().encode("utf-16")),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(read, change, caplog):
    assert repr(read(change(SAMPLE.read_bytes()))) == repr(list(read_events(SAMPLE)))
    assert not caplog.records


@pytest.mark.parametrize(
    "line",
    [
        b"Traceback",
        b"[1]",
        b'{"a": 1}',
        b'{"event": "a"} {}',
        b'{"event": "\xff"}',
        b'{"asyncmon":1,"ev',
        b'{"asyncmon":1,"event":"e"}',
        b'{"asyncmon":"1","event":"e","time_ns":1}',
        b'{"asyncmon":1,"event":"e","time_ns":1,"utc_offset":null}',
        b'{"asyncmon":1,"event":"e","time_ns":"1"}',
        b'{"asyncmon":1,"event":"e","time_ns":1,"context":3}',
        b'{"asyncmon":1,"event":"e","time_ns":1,"stat":"s","start_ns":0,"summary":{}}',
    ],
)
def test_a_bad_line_is_named_and_can_be_skipped(read, line, caplog):
    with pytest.raises(ValueError, match="log:2: "):
        read(GOOD + line + b"\n" + GOOD)
    assert len(read(GOOD + line + b"\n" + GOOD, skip_bad_lines=True)) == 2
    assert "log:2: skipped" in caplog.text


def test_a_newer_format_is_refused_by_name_and_never_skipped(read):
    with pytest.raises(ValueError, match=r"log:1: .*format 2.*upgrade"):
        read(b'{"asyncmon":2}\n', skip_bad_lines=True)


def test_gzip_that_is_cut_short_gives_what_it_has(read, caplog):
    assert len(read(gzip.compress(GOOD * 3)[:-4])) == 3
    assert "cut short" in caplog.text


def test_events_come_before_the_rest_of_the_file_is_read(tmp_path):
    (tmp_path / "log").write_bytes(GOOD + b"bad\n")
    assert next(read_events(tmp_path / "log")).name == "good"


def test_a_missing_file_fails_at_the_call(tmp_path):
    with pytest.raises(FileNotFoundError):
        read_events(tmp_path / "nothing", rotated=True)


@pytest.mark.parametrize(("fmt", "utc"), [("iso", True), ("iso", False), (None, True)])
def test_structlogs_own_json_is_read(read, fmt, utc):
    chain = [structlog.processors.TimeStamper(fmt, utc), structlog.processors.JSONRenderer()]
    before = mon.Event("now").time_ns
    line = structlog.wrap_logger(structlog.ReturnLogger(), chain).info("hi", took=math.inf, step=2)
    [event] = read(line.encode())
    assert (event.name, event.data, event.step) == ("hi", {"took": math.inf, "step": 2}, 2)
    assert before - 2000 <= event.time_ns <= mon.Event("now").time_ns + 2000


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"step": None},
        {"step": 3.0},
        {"step": "3"},
        {"context": {"user": 1}},
        {"context": 1},
        {"asyncmon": 2},
        {"asyncmon": True},
        {"event": 1},
        {"time_ns": 1.0},
        {"data": {"step": 4}},
        {"exact": {"n": "NaN"}},
        {"utc_offset": "east"},
    ],
    ids=str,
)
def test_many_plain_events_read_at_once_are_what_each_would_be_alone(change):
    usual = {"asyncmon": 1, "event": "e", "time_ns": 5, "step": 2, "n": 1.5, "d": {"a": [1]}}
    lines = [json.dumps(record).encode() for record in (usual, usual | change)]
    events = plain_events(lines)
    is_plain = change in ({}, {"step": None}, {"context": {"user": 1}})
    assert (events is not None) == is_plain
    if is_plain:
        alone = map(parse_event, lines)
        assert events == [(one.name, one.time_ns, one.step, one.data) for one in alone]
