"""`asyncmon report` for saved benchmark results."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import RenderableType

from asyncmon.bench import load
from asyncmon.bench._results import Result
from asyncmon.bench._tables import overview
from asyncmon.cli._errors import CommandError
from asyncmon.cli._render.bench_page import write_page
from asyncmon.cli._render.bench_terminal import as_text
from asyncmon.cli._render.terminal import draw, new_console, plain, spaced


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
    """Print the results, or with `html` draw them there."""
    try:
        results = {str(path): load(path) for path in paths}
    except ValueError as error:
        raise CommandError(str(error)) from None
    if html:
        write_page(html, results)
    if as_json:
        stored = [result.to_dict() for result in results.values()]
        print(json.dumps({"results": stored}, allow_nan=False))
    elif not html:
        _print(results)


def _print(results: Mapping[str, Result]) -> None:
    console = new_console()
    is_several = len(results) > 1
    parts: list[RenderableType] = []
    for name, result in results.items():
        if is_several:
            parts.append(plain(name, "bold underline"))
        parts.append(as_text(result, console))
    if is_several:
        parts.append(draw([overview(results)], console))
    console.print(spaced(parts))
