"""Cleaning up after an object of ours that is dropped.

Not with `__del__`, which would run after a `close` too, and swallow a Ctrl-C that lands in it. Nor
with `weakref.finalize`: at exit Python goes through those, and gives up on the program's own if
one of our threads adds or ends one meanwhile.
"""

import sys
import weakref
from collections.abc import Callable

_waiting: dict["Finalizer", tuple[weakref.ref[object], Callable[[], object]]] = {}


class Finalizer:
    """Calls `action` once: at `run`, or when `owner` is dropped. It does nothing at exit.

    It need not be kept. `action` must not refer to `owner`.
    """

    def __init__(self, owner: object, action: Callable[[], object]) -> None:
        _waiting[self] = weakref.ref(owner, self._on_drop), action

    def run(self) -> None:
        if waiting := _waiting.pop(self, None):
            _, action = waiting
            action()

    def _on_drop(self, _: object, is_over: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_over():  # by then this module's names may be gone
            self.run()
