"""Errors in the user's own code and files, as one line each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from asyncmon._events.secrets import mask
from asyncmon._probes import stacks
from asyncmon._runtime.frames import is_our_module
from asyncmon.cli._errors import CommandError, reason

_LONGEST = 400
_NO_ARGUMENT = re.compile(r"missing (\d+ required|value for argument)")
_OTHER_TREE = "exported input tree spec"


@contextmanager
def explained(doing: str, *, calls_model: bool = False) -> Iterator[None]:
    """Also a `SystemExit`, as a script may parse its arguments when it is imported."""
    try:
        yield
    except (CommandError, KeyboardInterrupt):
        raise
    except BaseException as error:
        text = _describe(error)
        if calls_model and _OTHER_TREE in text:  # torch prints both trees, in its own notation
            text = "the export takes other arguments; give as many as it was exported with, or none"
        elif calls_model and _NO_ARGUMENT.search(text):
            text += "; give each argument an --input"
        raise CommandError(f"{doing}: {text}") from error


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):  # a task group's own message says nothing
        error = error.exceptions[0]
    lines = [line.strip() for line in mask(reason(error)).splitlines() if line.strip()] or [""]
    # TorchScript puts a traceback of its own first, and the cause last.
    text = lines[-1] if "TorchScript" in lines[0] and len(lines) > 1 else " ".join(lines)
    text = text[:_LONGEST] + "..." * (len(text) > _LONGEST)
    stack = stacks.of_error(error)
    is_ours = stack and is_our_module(stack[-1].module)
    if is_ours and isinstance(error, TypeError | ValueError):
        return text
    name = type(error).__name__
    text = text if text.startswith(name) else f"{name}: {text}".removesuffix(": ")
    line = stacks.users_line(stack)
    return f"{text} ({Path(line.file).name}:{line.number})" if line else text


def refuse_placeholder(path: Path) -> None:
    """Name the cause, for a file that a checkout or a download left without its content."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs."):
        raise CommandError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if not start:
        raise CommandError(f"{path} is empty")


def require_torch(feature: str) -> None:
    if find_spec("torch") is None:
        raise CommandError(f"{feature} needs torch: install asyncmon's 'torch' extra")
