"""Having children log their stacks before the program kills them, as `with Pool()` does.

They could catch SIGTERM instead, but one that is in a long C call would then not die of it.
"""

import os
import signal
from typing import Any

from asyncmon._runtime import patching
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.threads import is_ours
from asyncmon.remote._workers import followers

_PATIENCE = 0.2  # seconds by which a kill is put off at most
_FRESH_FOR = 0.1  # seconds; a pool kills its workers one after another
_DEADLY = (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM))


class Kills:
    def __init__(self) -> None:
        self._patches: list[patching.Undo] = []
        self._fresh = Deadline(0)

    def start(self) -> None:
        self._patches.append(patching.wrap(os, "kill", self._kill))
        if hasattr(os, "killpg"):
            self._patches.append(patching.wrap(os, "killpg", self._kill))

    def stop(self) -> None:
        while self._patches:
            self._patches.pop()()

    def _kill(self, original: patching.Function, *args: Any, **options: Any) -> object:
        """A group goes by its leader's pid."""
        is_deadly = len(args) == 2 and args[1] in _DEADLY and type(args[0]) is int
        if is_deadly and followers.has(abs(args[0])) and not (self._fresh.left or is_ours()):
            followers.tell_of_kill(Deadline(_PATIENCE))
            self._fresh = Deadline(_FRESH_FOR)
        return original(*args, **options)
