"""Exit and fork, for ordinary processes and for `multiprocessing` children."""

import atexit
import bisect
import enum
import multiprocessing.util
import os
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from asyncmon._runtime import identity, patching
from asyncmon._runtime.clock import Deadline

EXIT_TIMEOUT = 5.0
AFTER_CTRL_C = 1.0  # seconds for leaving in good order, once the user has lost patience


class Phase(enum.Enum):
    """The steps of a shutdown, in order. Each hands what it has to those after it."""

    BLOCKS = enum.auto()  # what the program was in the middle of is cut short
    WORKERS = enum.auto()  # samples come in from child processes, and go out to the parent
    RANKS = enum.auto()  # the last windows are merged
    RUNS = enum.auto()  # a tracked run logs how it ended
    HANDLERS = enum.auto()  # open windows close, mailboxes drain, and sinks close
    WARNINGS = enum.auto()  # what the logger did not get goes to stderr


class Layer(enum.IntEnum):
    """The order in which a forked child resets itself."""

    RUNTIME = enum.auto()  # who it is, and its locks, threads and alarms
    EVENTS = enum.auto()  # handlers and their mailboxes
    METRICS = enum.auto()  # samples, windows and timed blocks
    FEATURES = enum.auto()  # all that is built on a bus, which may use that bus again
    CHILDREN = enum.auto()  # it joins its parent's run


class _ForkHook(NamedTuple):
    layer: Layer
    call: Callable[[], object]


_fork_hooks: list[_ForkHook] = []  # by layer, and within one as they came
_unrun_fork_hooks: list[_ForkHook] = []  # the same, but for the moments in which a child resets
_exit_hooks: dict[Phase, list[Callable[[Deadline], None]]] = {phase: [] for phase in Phase}
_done: set[tuple[Phase, int]] = set()  # the exit hooks that have run, by phase and index
exited = False  # the shutdown is over


def at_exit(phase: Phase, hook: Callable[[Deadline], None]) -> None:
    """Call `hook` in that phase of the shutdown. All hooks share one deadline."""
    _exit_hooks[phase].append(hook)


def ahead_of_exit_hooks(hook: Callable[[], None]) -> None:
    """Call `hook` once, ahead of the shutdown and of the `atexit` hooks that exist by now."""
    atexit.unregister(hook)
    atexit.register(hook)


def after_fork(layer: Layer, hook: Callable[[], object]) -> None:
    """Call `hook` in a forked child, once the layers below have forgotten the parent."""
    for hooks in (_fork_hooks, _unrun_fork_hooks):
        bisect.insort(hooks, _ForkHook(layer, hook), key=attrgetter("layer"))


def when_worker_starts(hook: Callable[[], None]) -> None:
    """Call `hook` in a `multiprocessing` child, just before its work. In one that works, now."""
    multiprocessing.util.register_after_fork(hook, lambda hook: hook())
    if identity.is_importing_parents_script():  # a spawned child runs none of those hooks
        spawned: Any = multiprocessing.context.SpawnProcess

        def start(original: patching.Function, *process: object) -> None:
            original()
            hook()

        patching.wrap(spawned, "_after_fork", start)
    elif identity.is_worker():
        hook()


def around_fork(before: Callable[[], object], after_in_parent: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after_in_parent)


def shut_down(timeout: float | None = None) -> None:
    """Run every phase, once. A hook that fails keeps no other from running.

    A signal may stop a thread in the middle of this. Another call then goes on from that hook.
    """
    global exited
    deadline = Deadline(timeout or EXIT_TIMEOUT)
    errors: list[Exception] = []
    while not exited:
        try:
            _run_hooks(deadline, errors)
            exited = True
        except KeyboardInterrupt:
            exited = not deadline.left
            deadline.cut_to(AFTER_CTRL_C)
    if errors:
        raise ExceptionGroup("asyncmon's shutdown failed in part", errors)


def _run_hooks(deadline: Deadline, errors: list[Exception]) -> None:
    for phase in Phase:
        for index, hook in enumerate(_exit_hooks[phase]):
            if (phase, index) not in _done:
                try:
                    hook(deadline)
                except Exception as error:
                    errors.append(error)
                _done.add((phase, index))


def _reset_child() -> None:
    """A hook's error keeps no other from running. Python reports the first, and goes on."""
    errors = []
    while _unrun_fork_hooks:
        try:
            _unrun_fork_hooks.pop(0).call()
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _prepare_next_fork() -> None:
    _unrun_fork_hooks[:] = _fork_hooks


def _exit_with_child(exit_hook: Callable[[], None]) -> None:
    # These children skip atexit. The priority is above that of multiprocessing's queues, so
    # handlers can still write to them.
    multiprocessing.util.Finalize(None, exit_hook, exitpriority=20)


after_fork(Layer.RUNTIME, identity.after_fork)
if hasattr(os, "register_at_fork"):
    # Each twice, as Ctrl-C can end one anywhere. The second then goes on from there.
    for _step in (_reset_child, _reset_child, _prepare_next_fork, _prepare_next_fork):
        os.register_at_fork(after_in_child=_step)
atexit.register(shut_down)
atexit.register(shut_down)  # Ctrl-C can land before the first line of the one that runs first
multiprocessing.util.register_after_fork(shut_down, _exit_with_child)
if identity.is_worker():
    _exit_with_child(shut_down)
