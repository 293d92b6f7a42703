"""Errors in the user's own code and files, as one line each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from asyncmon._events.secrets import mask
from asyncmon._probes import stacks
from asyncmon._runtime.endings import first_failure, outcome_of
from asyncmon._runtime.frames import is_our_module
from asyncmon._text.values import cut_to, file_and_line
from asyncmon.cli._errors import CommandError, reason

_LONGEST = 400  # characters of an error's text
_NO_ARGUMENT = re.compile(r"missing (\d+ required|value for argument)")
_OTHER_TREE = "exported input tree spec"


@contextmanager
def explained(doing: str, *, calls_model: bool = False) -> Iterator[None]:
    """Turn what the block raises into a `CommandError` that begins with `doing`.

    Also a `SystemExit`, as a script may parse its arguments when it is imported.
    """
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
    """The error's type and text, and the user's line that it came from."""
    if outcome_of(error).status == "failed":
        error = first_failure(error)
    while isinstance(error, BaseExceptionGroup):  # a group's own message says nothing
        error = error.exceptions[0]
    text = _one_line(mask(reason(error)))
    stack = stacks.of_error(error)
    is_ours = stack and is_our_module(stack[-1].module)
    if is_ours and isinstance(error, TypeError | ValueError):  # written for the user as it is
        return text
    name = type(error).__name__
    if not text.startswith(name):
        text = f"{name}: {text}".removesuffix(": ")
    if line := stacks.users_line(stack):
        text += f" ({file_and_line(line.file, line.number)})"
    return text


def _one_line(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if lines and "TorchScript" in lines[0]:
        lines = lines[-1:]  # It puts a traceback of its own first, and the cause last.
    return cut_to(" ".join(lines), _LONGEST)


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
