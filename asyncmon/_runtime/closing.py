"""The host's calls that can close a descriptor which a thread of ours has open for a moment.

The host's next file would get that number, and our thread would close it. So they wait for it.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from asyncmon._runtime import gate, patching

_STANDARD_STREAMS = (0, 1, 2)


@functools.cache
def watch_closing() -> None:
    patching.wrap(os, "closerange", _with_gate_shut)
    patching.wrap(os, "dup2", _dup2)
    patching.wrap(os, "close", _close)


def _with_gate_shut(function: Callable[..., object], *args: Any, **options: Any) -> object:
    try:
        gate.shut()
        return function(*args, **options)
    finally:
        gate.reopen()


def _dup2(original: patching.Function, *args: Any, **options: Any) -> object:
    """Programs redirect their output often, and those numbers are never ours."""
    target = args[1] if len(args) > 1 else options.get("fd2")
    if target in _STANDARD_STREAMS:
        return original(*args, **options)
    return _with_gate_shut(original, *args, **options)


def _close(original: patching.Function, *args: Any, **options: Any) -> None:
    """Only a call that fails waits. That is the sign of a loop which closes all numbers."""
    try:
        original(*args, **options)
    except OSError:
        if gate.callers():
            _with_gate_shut(lambda: None)
        raise
