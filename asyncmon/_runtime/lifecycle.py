"""Exit and fork, for ordinary processes and for `multiprocessing` children."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.complaints import complain

T = TypeVar("T")

EXIT_TIMEOUT = 5.0

_exit_hooks: list[Callable[[Deadline], None]] = []
exited = False


class Roster(Generic[T]):
    """A weak set that any thread may change while another walks it. It keeps their order."""

    def __init__(self) -> None:
        self._refs: dict[weakref.ref[T], None] = {}

    def add(self, member: T) -> None:
        self._refs[weakref.ref(member, self._forget)] = None

    def discard(self, member: T) -> None:
        self._forget(weakref.ref(member))

    def _forget(self, ref: weakref.ref[T]) -> None:
        self._refs.pop(ref, None)

    def __len__(self) -> int:
        return len(self._refs)

    def __iter__(self) -> Iterator[T]:
        # `list` is atomic. `dict.copy` is not: on Python 3.11 it can start a garbage collection.
        return iter([member for ref in list(self._refs) if (member := ref()) is not None])


def at_exit(hook: Callable[[Deadline], None]) -> None:
    """Call `hook` at exit, before those registered earlier. They all share one deadline."""
    _exit_hooks.append(hook)


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def _exit() -> None:
    global exited
    if exited:
        return
    deadline = Deadline(EXIT_TIMEOUT)
    for hook in reversed(_exit_hooks):
        try:
            hook(deadline)
        except Exception as error:
            complain("a step of the shutdown failed", error)
    exited = True


def _exit_with_child(exit_hook: Callable[[], None]) -> None:
    # These children skip atexit. The priority is above that of multiprocessing's queues, so
    # handlers can still write to them.
    multiprocessing.util.Finalize(None, exit_hook, exitpriority=20)


atexit.register(_exit)
multiprocessing.util.register_after_fork(_exit, _exit_with_child)
# A spawned child imports its main module, and so perhaps this one, before it knows its parent.
if multiprocessing.parent_process() or hasattr(multiprocessing.current_process(), "_inheriting"):
    _exit_with_child(_exit)
