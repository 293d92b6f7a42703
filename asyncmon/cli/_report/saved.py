"""`asyncmon report` for saved benchmark results."""

import json
from collections.abc import Sequence
from pathlib import Path

from rich.console import RenderableType

from asyncmon.bench import load
from asyncmon.bench._tables import overview
from asyncmon.cli._errors import CommandError
from asyncmon.cli._render.bench_page import check_page, write_page
from asyncmon.cli._render.bench_terminal import as_text
from asyncmon.cli._render.terminal import new_console, paragraphs, plain, table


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
    check_page(html)
    try:
        results = {str(path): load(path) for path in paths}
    except ValueError as error:
        raise CommandError(str(error)) from None
    if html:
        write_page(html, results)
    if as_json:
        print(json.dumps({"results": [r.to_dict() for r in results.values()]}, allow_nan=False))
    elif not html:
        console = new_console()
        parts: list[RenderableType] = []
        for name, result in results.items():
            parts += [plain(name, "bold underline")] * (len(results) > 1)
            parts.append(as_text(result, console))
        if len(results) > 1:
            parts.append(table(overview(results), console.width))
        console.print(paragraphs(parts))
