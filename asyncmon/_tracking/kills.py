"""Having a child log its stacks before the program kills it, as `with Pool()` does.

It could catch SIGTERM instead, but in a long C call it would then not die of that.
"""

import functools
import os
import signal
from collections import deque
from collections.abc import Callable
from typing import Any

from asyncmon._runtime import patching
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.threads import is_ours
from asyncmon.remote._workers import followers

_PATIENCE = 0.2  # seconds by which a burst of kills is put off, as a pool's of its workers
_LEAST_PATIENCE = 0.02  # seconds, for each kill once stuck children have used that up
_BURST = 0.05  # seconds between two kills of one burst
_DEADLY = (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM))

killed: deque[int] = deque(maxlen=1000)
"""The pids that the program has killed of late."""

_burst = Deadline(0)
_patience = Deadline(0)


def watch_kills(patches: patching.Patches) -> None:
    signs = {"kill": 1, "killpg": -1} if hasattr(os, "killpg") else {"kill": 1}
    for name, sign in signs.items():
        patches.wrap(os, name, functools.partial(_kill, sign))


def _kill(sign: int, original: patching.Function, *args: Any, **options: Any) -> object:
    is_deadly = len(args) == 2 and args[1] in _DEADLY and type(args[0]) is int
    if is_deadly and not is_ours():
        killed.append(args[0])
        _wait_for_stacks(functools.partial(_is_hit, sign * args[0]))
    return original(*args, **options)


def _wait_for_stacks(is_hit: Callable[[int], bool]) -> None:
    global _burst, _patience
    if not _burst.left:
        _patience = Deadline(_PATIENCE)
    followers.tell_of_kill(is_hit, Deadline(max(_patience.left or 0, _LEAST_PATIENCE)))
    _burst = Deadline(_BURST)


def _is_hit(target: int, pid: int) -> bool:
    """As for `os.kill`, a negative target is a process group, and 0 our own."""
    if target > 0:
        return pid == target
    try:
        return os.getpgid(pid) == (-target or os.getpgid(0))
    except OSError:  # it has ended
        return False
