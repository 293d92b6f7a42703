import contextlib
import gzip
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import asyncmon as mon
from asyncmon._log.lines import LogLines


@pytest.fixture(params=["kept open", "closed between looks"])
def poll(cli, request, monkeypatch):
    """Follow `run.jsonl`: each call gives the `n` of the lines that are new."""
    has_room = request.param == "kept open"
    monkeypatch.setattr("asyncmon._log.lines.has_room_beyond", lambda number: has_room)
    Path("run.jsonl").touch()
    log = LogLines(Path("run.jsonl"))

    def read():
        text = b"".join(line for _, lines in log.read(growing=True) for line in lines)
        assert text.count(b"{") == text.count(b"}\n")
        return list(map(int, re.findall(rb'"n":(\d+)', text)))

    read.log = log
    read.is_kept_open = has_room
    yield read
    log.close()


def numbered(*span):
    return [mon.Event("e", data={"n": n}) for n in range(*span)]


@pytest.mark.parametrize("burst", [1, 2, 3, 7, 20])
def test_every_line_comes_once_across_rotations(poll, write, burst):
    seen = poll()
    for start in range(0, 42, burst):
        write(numbered(start, start + burst), max_bytes=200)
        seen += poll()
    assert seen == list(range(start + burst))
    assert (poll(), poll.log.missed) == ([], 0)


def test_rotations_in_the_middle_of_a_read_lose_nothing(poll, write):
    write(numbered(9), max_bytes=200)
    seen, count = [], 9
    for _, lines in poll.log.read(growing=True):
        seen += map(int, re.findall(rb'"n":(\d+)', b"".join(lines)))
        if count < 60:
            write(numbered(count, count := count + 4), max_bytes=200)
    assert seen + poll() == list(range(count))


def test_rotated_files_that_were_deleted_unread_are_counted(poll, write):
    write(numbered(1), max_bytes=1, backups=2)
    assert poll() == [0]
    write(numbered(1, 8), max_bytes=1, backups=2)
    missed = 4 if poll.is_kept_open else 5  # nobody can tell that the first had no more lines
    assert (poll(), poll.log.missed) == ([5, 6, 7], missed)


def test_half_a_line_waits_for_its_end_or_its_removal(poll, write):
    with open("run.jsonl", "ab", buffering=0) as file:
        file.write(b'{"event":"e","n":1')
        assert poll() == []
        file.write(b'0}\n{"asyncmon":1,"event":"torn","n":5')
        assert poll() == [10]
    write(numbered(2))
    assert poll() == [0, 1]


@pytest.mark.parametrize(
    "clear",
    [lambda log: log.write_text(""), Path.unlink, lambda log: log.rename("other")],
    ids=["emptied", "deleted", "moved"],
)
def test_a_log_that_starts_again_is_followed(poll, write, clear):
    log = write(numbered(3))
    assert poll() == [0, 1, 2]
    clear(log)
    assert poll() == []
    write(numbered(3, 5), max_bytes=1)
    assert poll() == [3, 4]


@pytest.mark.parametrize("encode", [gzip.compress, lambda text: text.decode().encode("utf-16")])
def test_an_encoded_log_is_read_once(poll, write, encode):
    log = write(numbered(2))
    log.write_bytes(encode(log.read_bytes()))
    assert (poll(), poll()) == ([0, 1], [])


def test_the_screen_keeps_up_fits_80_columns_and_ends_with_the_report(cli, write, window):
    pty = pytest.importorskip("pty")
    names = [f"a/name/so/long/that/it/has/to/wrap/in/a/narrow/terminal/{n}" for n in range(30)]
    write([window(name, [1], 0) for name in names], max_bytes=2000)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "asyncmon", "report", "--follow", "run.jsonl"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24", "PYTHONUTF8": "1"}
    output = bytearray()

    def wait_for(text):
        while text.encode() not in output:
            output.extend(os.read(ours, 2**16))

    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        try:
            wait_for("30 events")
            write([window(name, [2], 1) for name in names], max_bytes=2000)
            write([mon.Event("asyncmon.dropped", data={"handler": "the_last_row", "count": 1})])
            wait_for("the_last_row")
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(OSError):  # how a terminal says that the program has ended
                while more := os.read(ours, 2**16):
                    output.extend(more)
            assert process.wait() == 0
        finally:
            process.kill()
            os.close(ours)
    # What follows the return to the main screen.
    final = re.sub(r"\x1b\[[\d;?]*\w", "", output.decode().rpartition("\x1b[?1049l")[2])
    assert final.lstrip().startswith("run.jsonl: 61 events")
    assert max(map(len, final.splitlines())) <= 80


def test_more_logs_than_descriptors_can_be_followed(write, run_python):
    pytest.importorskip("resource")
    for rank in range(100):
        write(numbered(2), f"run/rank{rank}.jsonl")
    done = run_python("""
        import pathlib, resource
        from asyncmon.runs import RunReader

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with RunReader("run") as reader:
            for _ in range(2):
                list(reader.read(growing=True))
                print(reader.runs()[0].to_dict()["count"])
                for log in pathlib.Path("run").iterdir():
                    log.write_text(log.read_text() * 2)
    """)
    assert done.stdout.split() == ["200", "400"]
