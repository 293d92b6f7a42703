"""A tracked log's finished parts are compressed, and every reader still has each line once."""

import gzip
import json
import os
import random
import shutil
import threading
from pathlib import Path

import pytest

import asyncmon as mon
from asyncmon._log import parts
from asyncmon._log.compression import compress
from asyncmon._tracking import session
from asyncmon._tracking.folder import peers_in
from asyncmon._tracking.log import PART_BYTES, ProcessLog
from asyncmon.runs import RunReader, load
from asyncmon.sinks import read_events

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("asyncmon._tracking.log.PART_BYTES", 3000)


def track(folder):
    return mon.track(folder, window_size="step", sample_interval=None, resource_interval=None)


def train(steps):
    for step in steps:
        mon.record_many({"long/loss": step}, step=step)
        assert mon.flush()


def steps_in_files(folder):
    """As `zcat -f folder/*` finds them."""
    steps = []
    for file in folder.glob("attempt*"):
        data = file.read_bytes()
        text = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        steps += [json.loads(line)["step"] for line in text.splitlines() if b"long/loss" in line]
    return sorted(steps)


def losses_among(events):
    return [event.step for event in events if getattr(event, "stat", "") == "long/loss"]


def losses_in(log):
    return losses_among(read_events(log))


def wait_for_compression():
    assert session.current()._log._compressing.wait(100)


@pytest.fixture
def long_run(tmp_path, small_parts):
    """The log of 100 steps."""
    with track(tmp_path / "run"):
        train(range(100))
    [log] = (tmp_path / "run").glob("*.jsonl")
    return log


def test_a_short_run_is_one_plain_file(tmp_path):
    with track(tmp_path):
        train(range(100))
    assert [file.suffix for file in tmp_path.glob("attempt*")] == [".jsonl"]


def test_all_files_of_a_long_run_but_the_last_are_compressed(long_run):
    folder = long_run.parent
    names = sorted(file.name.removeprefix(long_run.name) for file in folder.glob("*attempt*"))
    assert names[:4] == ["", ".000001.gz", ".000002.gz", ".000003.gz"]
    assert all(name.endswith(".gz") for name in names[1:])
    assert steps_in_files(folder) == losses_in(long_run) == list(range(100))
    for paths in (folder, long_run, list(folder.glob("attempt*"))):
        run = load(paths)
        assert (run.status, run.summary("long/loss").count, run.warnings) == ("ok", 100, [])


def test_a_window_of_one_sample_takes_under_60_bytes(tmp_path, monkeypatch):
    assert PART_BYTES == 16 * 2**20  # as the manual says; smaller parts make this test quick
    monkeypatch.setattr("asyncmon._tracking.log.PART_BYTES", 2**18)
    numbers = random.Random(0)
    with track(tmp_path):
        for step in range(40):
            mon.record_many({f"long/m{n}": numbers.random() for n in range(50)}, step=step)
            assert mon.flush()
    compressed = [file.read_bytes() for file in tmp_path.glob("*.gz")]
    windows = sum(gzip.decompress(data).count(b"long/m") for data in compressed)
    assert sum(map(len, compressed)) / windows < 60


def test_a_long_run_is_resumed_like_any_other(long_run):
    with track(long_run.parent):
        train(range(60, 120))
    run = load(long_run.parent)
    assert (run.attempts, run.summary("long/loss").sum) == (2, sum(range(120)))


def test_the_user_may_compress_the_last_file_too(long_run):
    last = long_run.with_name(f"{long_run.name}.gz")
    last.write_bytes(gzip.compress(long_run.read_bytes()))
    long_run.unlink()
    for paths in (last.parent, last, list(last.parent.glob("attempt*"))):
        run = load(paths)
        assert (run.status, run.summary("long/loss").count) == ("ok", 100)


@pytest.mark.parametrize(
    "which",
    [slice(1), slice(2, 3), slice(-1, None), slice(None)],
    ids=["first", "third", "last", "all"],
)
def test_deleted_parts_are_counted_and_the_rest_is_still_the_run(long_run, which, caplog):
    deleted = sorted(long_run.parent.glob("*.gz"))[which]
    for part in deleted:
        part.unlink()
    run = load(long_run.parent)
    assert run.status == "ok"
    counts = [row["count"] for row in run.to_dict()["stats"] if row["name"] == "long/loss"]
    assert sum(counts) == len(losses_in(long_run)) < 100
    assert f": {len(deleted)} rotated file" in run.warnings[0]
    assert f"{deleted[0].stem}: skipped" in caplog.text
    with track(long_run.parent):
        train(range(100, 110))
    assert load(long_run.parent).attempts == 2


@pytest.mark.parametrize("left", [b"", gzip.compress(b"", mtime=0)], ids=["plain", "gzip"])
def test_a_part_that_a_failed_copy_left_empty_is_counted_as_missing(long_run, left):
    _, compressed = parts.forms_of(long_run, 2)
    compressed.write_bytes(left)
    [warning] = load(long_run.parent).warnings
    assert warning.endswith(": 1 rotated file went missing.")


def test_parts_that_are_deleted_during_the_run_are_counted(tmp_path, small_parts):
    with track(tmp_path):
        train(range(50))
        wait_for_compression()
        deleted = [part.unlink() for part in tmp_path.glob("*.gz")]
        train(range(50, 100))
    assert f": {len(deleted)} rotated files went missing" in load(tmp_path).warnings[0]


def test_the_next_user_of_a_log_numbers_its_parts_on(tmp_path, small_parts):
    path = tmp_path / "attempt1-slot1-abcdef.jsonl"
    deleted = []
    for pid in (1, 2):
        deleted += [part.unlink() for part in tmp_path.glob("*.gz")]
        log = ProcessLog()
        log.begin(path, {"run_id": "abcdef", "attempt": 1, "pid": pid}, {}, is_slot=True)
        for _ in range(3):
            log.handle_batch([mon.Event("e", data={"text": "x" * 3000})])
        assert log._compressing.wait(100)
        log.close()
    assert parts.parts_of(path) == [3, 4, 5]
    assert f": {len(deleted)} rotated files went missing" in load(tmp_path).warnings[0]


@pytest.mark.parametrize("left", [None, b"", b'{"asyncmon":1,"ev'], ids=["none", "empty", "torn"])
def test_the_next_user_of_a_log_counts_the_part_of_one_that_was_killed_as_it_rotated(
    tmp_path, left
):
    path = tmp_path / "attempt1-slot1-abcdef.jsonl"
    part, _ = parts.forms_of(path, 1)

    def use(pid):
        log = ProcessLog()
        log.begin(path, {"run_id": "abcdef", "attempt": 1, "pid": pid}, {}, is_slot=True)
        log.close()

    use(1)
    path.rename(part)
    if left is not None:
        path.write_bytes(left)
    use(2)
    assert load(tmp_path).to_dict()["count"] == 2
    part.unlink()
    assert ": 1 rotated file went missing" in load(tmp_path).warnings[0]


def test_a_file_begins_with_the_start_event_also_after_a_full_disk(
    tmp_path, small_parts, monkeypatch
):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    path = tmp_path / "attempt1-pid1-abcdef.jsonl"
    log = ProcessLog()
    log.begin(path, {"run_id": "r", "attempt": 1}, {})
    log.handle_batch([mon.Event("e", data={"text": "x" * 3000})])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):  # noqa: PT012
        patch.setattr(log._file, "_fill", full_disk)
        log.handle_batch([mon.Event("asyncmon.failed", data={"handler": "h", "count": 1})])
    log.handle_batch([mon.Event("e")])
    assert log._compressing.wait(100)
    log.close()
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert [line["event"] for line in lines] == ["asyncmon.run.start", "asyncmon.failed", "e"]
    assert lines[0]["parts_before"] == 1


def test_a_part_that_is_deleted_while_it_is_compressed_stays_deleted(tmp_path, monkeypatch):
    log = tmp_path / "a.jsonl"
    plain, _ = parts.forms_of(log, 1)
    plain.write_text("{}")
    monkeypatch.setattr(os, "fsync", lambda number: plain.unlink())
    assert not compress(log, 1)
    assert not list(tmp_path.iterdir())


def test_a_follower_is_not_misled_by_a_listing_that_misses_a_part(
    tmp_path, small_parts, monkeypatch
):
    with track(tmp_path), RunReader(tmp_path) as reader:
        list(reader.read(growing=True))
        train(range(30))
        listings = [[]]
        parts_of = parts.parts_of
        monkeypatch.setattr(
            parts, "parts_of", lambda log: listings.pop() if listings else parts_of(log)
        )
        list(reader.read(growing=True))
        assert reader.runs()[0].summary("long/loss").count == 30


def test_no_event_waits_for_a_part_to_reach_the_disk(tmp_path, small_parts, monkeypatch):
    synced = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda number: synced.wait(100))
    with track(tmp_path):
        train(range(50))
        found = steps_in_files(tmp_path)
        synced.set()
    assert found == steps_in_files(tmp_path) == list(range(50))


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("burst", [1, 7, 40])
def test_a_follower_has_each_step_once(tmp_path, small_parts, monkeypatch, has_room, burst):
    monkeypatch.setattr("asyncmon._log.lines.has_room_beyond", lambda number: has_room)
    with track(tmp_path), RunReader(tmp_path) as reader:
        for start in range(0, 80, burst):
            train(range(start, start + burst))
            list(reader.read(growing=True))
            [run] = reader.runs()
            assert run.summary("long/loss").count == start + burst
            assert run.summary("long/loss").sum == sum(range(start + burst))


def test_a_reader_finds_parts_that_are_made_and_compressed_while_it_reads(tmp_path, small_parts):
    with track(tmp_path):
        train(range(50))
        [log] = tmp_path.glob("*.jsonl")
        unread = read_events(log)
        begun = read_events(log)
        next(begun)
        train(range(50, 100))
        assert losses_among(unread) == list(range(100))
        steps = losses_among(begun)  # as far as the file that was the last when it began
        assert steps[:50] == list(range(50))
        assert steps == list(range(len(steps)))


KILLED = """
import asyncmon._tracking.log
asyncmon._tracking.log.PART_BYTES = 3000
calls_left = int(sys.argv[1])

def dying(function):
    def call(*args, **options):
        global calls_left
        result = function(*args, **options)
        calls_left -= 1
        if not calls_left:
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    return call

with mon.track("run", window_size="step", sample_interval=None, resource_interval=None):
    for name in ("rename", "fsync", "replace"):
        setattr(os, name, dying(getattr(os, name)))
    for step in range(100):
        mon.record_many({"long/loss": step}, step=step)
        mon.flush()
        print(step, flush=True)
        asyncmon._tracking.session.current()._log._compressing.wait(100)
"""


@pytest.mark.parametrize("calls", [5, 6, 7, 8], ids=["rotated", "drafted", "replaced", "renamed"])
def test_a_kill_at_any_point_loses_nothing_and_counts_nothing_twice(run_script, tmp_path, calls):
    done = run_script(KILLED, str(calls))
    assert done.returncode == -9
    flushed = list(map(int, done.stdout.split()))
    folder = tmp_path / "run"
    steps = steps_in_files(folder)
    assert steps in (flushed, [*flushed, len(flushed)])
    run = load(folder)
    assert (run.status, run.summary("long/loss").count) == ("unfinished", len(steps))
    assert not list(folder.glob(".*.jsonl*"))
    [peer] = peers_in(folder)
    assert peer.has_written_since(peer.started - 60)
    assert not peer.has_ended()


def test_a_part_that_cannot_be_compressed_stays_whole_until_it_can(
    tmp_path, small_parts, monkeypatch, caplog
):
    def full_disk(number):
        raise OSError("No space left on device")

    with track(tmp_path):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full_disk)
            train(range(30))
            wait_for_compression()
        assert not list(tmp_path.glob("*.gz")) + list(tmp_path.glob(".*.compressing"))
        train(range(30, 60))
    assert caplog.text.count("stays uncompressed: No space left") == 1
    assert {file.suffix for file in tmp_path.glob("attempt*")} == {".jsonl", ".gz"}
    assert steps_in_files(tmp_path) == list(range(60))


def test_parts_follow_a_folder_that_is_moved_and_begin_anew_in_one_that_is_cleared(
    tmp_path, small_parts
):
    with track(tmp_path / "a"):
        train(range(30))
        wait_for_compression()
        shutil.rmtree(tmp_path / "a")
        train(range(30, 60))
        wait_for_compression()
        (tmp_path / "a").rename(tmp_path / "b")
        train(range(60, 90))
    run = load(tmp_path / "b")
    assert (run.status, run.summary("long/loss").sum) == ("ok", sum(range(30, 90)))
    assert not any("missing" in warning for warning in run.warnings)


@pytest.mark.parametrize("name", ["attempt1-rank{}-abcdef.jsonl", "rank{}.jsonl"])
def test_a_folder_is_listed_as_often_for_many_logs_as_for_few(tmp_path, monkeypatch, name):
    def listings(count):
        folder = tmp_path / str(count)
        folder.mkdir()
        for rank in range(count):
            start = {"asyncmon": 1, "event": "asyncmon.run.start", "time_ns": 1, "run_id": "r"}
            text = json.dumps(start | {"rank": rank, "attempt": 1 + rank % 2}) + "\n"
            (folder / name.format(rank)).write_text(text)
        listed = []
        listdir, scandir = os.listdir, os.scandir
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
            patch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
            load(folder)
            load(list(folder.iterdir()))
            with track(folder):
                pass
        return list(map(str, listed)).count(str(folder))

    assert 0 < listings(40) == listings(4)


def test_the_sample_of_a_folder_with_parts_opens():
    run = load(SAMPLES / "run-v2")
    assert (run.status, run.warnings) == ("ok", [])
    assert (run.summary("loss").count, run.summary("train/step").count) == (40, 40)
