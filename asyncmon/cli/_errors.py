"""Failures that the user can mend. Each becomes one line and exit code 2."""

import os
from pathlib import Path
from typing import NamedTuple


class _OutputFile(NamedTuple):
    kind: str
    usual_start: bytes | tuple[bytes, ...]
    usual_suffixes: tuple[str, ...]


# What each option writes.
_OUTPUTS = {
    "--html": _OutputFile("page", b"<", (".html", ".htm")),
    "--stacks": _OutputFile(
        "list of stacks", (b"awaiting;", b"running;", b"waiting;"), (".folded",)
    ),
    "--save": _OutputFile("saved result", b'{"format"', (".json",)),
    "--profile": _OutputFile("trace", b'{"schemaVersion"', (".json", ".gz")),
    "--log": _OutputFile("log", b'{"asyncmon"', (".jsonl", ".log")),
}


class CommandError(Exception):
    """Its text says what is wrong, and how to mend it."""


def reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def check_writable(path: Path | None, option: str) -> None:
    """Fail before the long work whose result would have nowhere to go, or would ruin a file."""
    if path is None:
        return
    if path.is_dir():
        raise CommandError(f"{option} {path}: that is a folder; name a file")
    if not path.parent.is_dir():
        raise CommandError(f"{option} {path}: there is no folder {path.parent}")
    changed = path if path.exists() else path.parent
    if not os.access(changed, os.W_OK):
        raise CommandError(f"{option} {path}: you may not write there")
    # `--html rank*.jsonl` takes the first log for the page's name.
    output = _OUTPUTS[option]
    if path.is_file() and path.suffix not in output.usual_suffixes:
        with path.open("rb") as file:
            start = file.read(64).lstrip()
        if start and not start.startswith(output.usual_start):
            raise CommandError(
                f"{option} {path} would damage a file that is no {output.kind}; name another"
            )
