"""Having a child log its stacks before the program kills it, as `with Pool()` does.

It could catch SIGTERM instead, but in a long C call it would then not die of that.
"""

import os
import signal
from typing import Any

from asyncmon._runtime import patching
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.threads import is_ours
from asyncmon.remote._workers import followers

_PATIENCE = 0.2  # seconds by which a kill is put off at most
_DEADLY = (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM))


def watch_kills() -> list[patching.Undo]:
    return [patching.wrap(os, name, _kill) for name in ("kill", "killpg") if hasattr(os, name)]


def _kill(original: patching.Function, *args: Any, **options: Any) -> object:
    """A group goes by its leader's pid."""
    is_deadly = len(args) == 2 and args[1] in _DEADLY and type(args[0]) is int
    if is_deadly and not is_ours():
        followers.tell_of_kill(abs(args[0]), Deadline(_PATIENCE))
    return original(*args, **options)
