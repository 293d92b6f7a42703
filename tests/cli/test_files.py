import gzip
import re
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def text(write, window):
    """The lines of a log whose samples add up to 55."""
    return write((window("é", [n, 0], n) for n in range(11)), "source.jsonl").read_text("utf-8")


def total(done):
    return sum(row["sum"] for row in done.json["stats"])


FORMS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined files with boms": lambda text: b"".join(
        line.encode("utf-8-sig") for line in text.splitlines(keepends=True)
    ),
    "joined to a file that is only a bom": lambda text: ("\ufeff" + text).encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "whole numbers with a point": lambda text: re.sub(
        r"(?<=[:,\[])(-?\d+)(?=[],}])", r"\1.0", text
    ).encode(),
    "spaces": lambda text: text.replace('":', '" : ').encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_reads_the_same_however_it_was_saved(cli, text, form):
    Path("log").write_bytes(FORMS[form](text))
    done = cli("report", "log", "--json")
    assert (total(done), done.json["warnings"]) == (55, [])


def test_empty_labels_are_the_same_as_none(cli, text):
    Path("log").write_text(text.replace('"stat":', '"labels":{},"stat":', 5), "utf-8")
    [row] = cli("report", "log", "--json").json["stats"]
    assert (row["sum"], row["labels"]) == (55, {})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "log is empty"),
        (b"\n \n", "log is empty"),
        (b"step,loss\n1,0.5\n", "is no JSON log from asyncmon or structlog (it is CSV"),
        (b"some words\n", "is no JSON log from asyncmon or structlog (log:1: "),
        (b'{"a": 1}\n', "no 'event' key"),
        (b'{\n  "event": "pretty"\n}\n', "not one JSON object"),
        (b'{"event": "a"}\r{"event": "b"}\r', "the lines end in CR alone"),
        (bytes(range(256)) * 3000, "is no JSON log"),
        (b'[{"event": "a"}]', "is a JSON array"),
        (b'[\n  {"event": "a",\n   "n": 1}\n]', "is a JSON array"),
        (b"[" * 100_000, "is no JSON log"),
        (b'{"asyncmon":1,"ev', "cut short"),
        ('{"asyncmon":1,"event":"é'.encode("utf-8-sig")[:-1], "cut short before"),
        ('{"event": "a"}\n'.encode("utf-32"), "not UTF-8 text"),
        (b"\x1f\x8b" + b"junk" * 9, "log is damaged"),
        (b'{"event": "a"}\n{"asyncmon":2,"stat":"x"}\n', "log:2: it is in asyncmon log format 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_empty_or_foreign_file_gets_one_line(cli, content, words):
    Path("log").write_bytes(content)
    line = cli("report", "log").error
    assert words in line
    assert len(line) < 250


def test_a_missing_file_or_a_folder_gets_one_line(cli):
    assert cli("report", "no/log").error == "asyncmon: no/log: No such file or directory"
    assert "No such file" in cli("report", "log", "--follow").error
    assert "is a folder" in cli("report", ".").error


def test_what_is_skipped_is_told(cli, text):
    lines = text.splitlines(keepends=True)
    wrong = [lines[3].replace('"count":2', '"count":3'), lines[3].replace('"é"', '"é","unit":[]')]
    Path("log").write_text("".join([*lines, "Traceback\n", *wrong, lines[5][:50]]), "utf-8")
    Path("empty").touch()
    done = cli("report", "log", "empty", "--json")
    skipped, torn, empty = done.json["warnings"]
    assert total(done) == 55
    assert skipped.startswith("Skipped 3 bad lines, first log:12: ")
    assert (torn, empty) == ("log:15: the last line is cut short.", "empty has no events.")
    assert "Warning: Skipped 3" in cli("report", "log").out


def test_a_cut_gzip_file_gives_what_it_holds_and_stops_no_later_file(cli, text):
    Path("log.000001.gz").write_bytes(gzip.compress(text.encode())[:-8])
    Path("log").write_text(text, "utf-8")
    done = cli("report", "log", "--json")
    assert total(done) == 110
    assert done.json["warnings"] == ["log.000001.gz: the gzip data is cut short."]


def test_a_foreign_file_is_not_followed(cli):
    Path("log").write_text("step,loss\n")
    assert "is no JSON log" in cli("report", "log", "--follow").error


def test_each_rotated_file_is_read_once_however_it_is_named(cli, write, window):
    log = write((window("x", [n], n) for n in range(11)), max_bytes=400)
    first, second = Path("run.jsonl.000001"), Path("run.jsonl.000002")
    for part in (first, second):
        Path(f"{part}.gz").write_bytes(gzip.compress(part.read_bytes()))
    first.unlink()
    Path("latest").symlink_to(log)
    assert total(cli("report", log, "--json")) == 55
    assert total(cli("report", "latest", "--json")) == 55
    assert total(cli("report", *Path().glob("run.jsonl*"), log, "latest", "--json")) == 55
    shutil.move(log, "run.jsonl.000099")
    assert total(cli("report", log, "--json")) == 55
