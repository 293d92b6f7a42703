"""Failures that the user can mend. Each becomes one line and exit code 2."""

import os
from pathlib import Path

# For each option that writes a file: what it writes, how that begins, and its usual suffixes.
_OUTPUTS = {
    "--html": ("page", b"<", (".html", ".htm")),
    "--save": ("saved result", b'{"format"', (".json",)),
    "--profile": ("trace", b'{"schemaVersion"', (".json", ".gz")),
    "--log": ("log", b'{"asyncmon"', (".jsonl", ".log")),
}


class CommandError(Exception):
    pass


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
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CommandError(f"{option} {path}: you may not write there")
    # `--html rank*.jsonl` takes the first log for the page's name.
    kind, usual_start, suffixes = _OUTPUTS[option]
    if path.is_file() and path.suffix not in suffixes:
        with path.open("rb") as file:
            start = file.read(64).lstrip()
        if start and not start.startswith(usual_start):
            raise CommandError(
                f"{option} {path} would damage a file that is no {kind}; name another"
            )
