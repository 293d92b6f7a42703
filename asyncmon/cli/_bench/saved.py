"""`asyncmon report` for saved benchmark results."""

import json
from collections.abc import Sequence
from pathlib import Path

from asyncmon.bench import load
from asyncmon.cli._bench.results import as_text
from asyncmon.cli._errors import CommandError
from asyncmon.cli._terminal import new_console, paragraphs


def is_saved_result(path: str | Path) -> bool:
    """Whether the file begins as a saved result does. A pipe is left unread."""
    try:
        if not Path(path).is_file():
            return False
        with open(path, "rb") as file:
            return b'"asyncmon.bench"' in file.read(100)
    except OSError:
        return False


def report_results(paths: Sequence[Path], *, as_json: bool, html: Path | None) -> None:
    try:
        results = [load(path) for path in paths]
    except ValueError as error:
        raise CommandError(str(error)) from None
    if html:
        raise CommandError("--html cannot draw saved results")
    if as_json:
        print(json.dumps({"results": [result.to_dict() for result in results]}, allow_nan=False))
    else:
        console = new_console()
        console.print(paragraphs([as_text(result, console) for result in results]))
