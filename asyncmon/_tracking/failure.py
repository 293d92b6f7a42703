"""An error, as the fields of an event."""

import traceback
from typing import Any

from asyncmon._events.secrets import mask
from asyncmon._probes import stacks
from asyncmon._probes.resources.gpus import read_allocators
from asyncmon._runtime.endings import first_failure
from asyncmon._tracking import exit_code

LONGEST_TEXT = 20_000
"""Characters of an error or a traceback."""


def fields_of(raised: BaseException) -> dict[str, Any]:
    """Texts are masked before they are cut, as a cut might part a secret from its name."""
    error = first_failure(raised)
    text = "".join(traceback.format_exception(raised))
    fields: dict[str, Any] = {"traceback": mask(text)[-LONGEST_TEXT:], "error": text_of(error)}
    fields |= place_of(line_of(error))
    if "OutOfMemoryError" in type(error).__name__ and (allocators := read_allocators()):
        fields["gpu_memory"] = allocators
    return fields


def line_of(error: BaseException) -> stacks.Line | None:
    return stacks.line_to_blame(exit_code.stack_of(error))


def place_of(line: stacks.Line | None) -> dict[str, Any]:
    if line is None:
        return {}
    return {"file": line.file, "line": line.number, "function": line.function}


def text_of(error: BaseException) -> str:
    try:
        message = mask(str(error))[:LONGEST_TEXT]
    except Exception:
        message = ""
    return f"{type(error).__qualname__}: {message}".removesuffix(": ")
