"""What a test was waiting for when it failed: its timed blocks in flight, and its tasks."""

import asyncio
import gc
import sys
import threading
from collections import defaultdict

from asyncmon._bus import Bus, core_of, default_bus
from asyncmon._probes import stacks
from asyncmon._probes.in_flight import InFlight, in_flight
from asyncmon._runtime.loops import Task, task_is_done, task_name
from asyncmon.testing._guards.closing import add_close_callback, remove_close_callback

_SHOWN = 20  # blocks, and different stacks of tasks
_OWN_TASKS = ("anyio.", "asyncmon.", "trio.")


class WaitWatch:
    """Has timed blocks note their lines, and remembers what a closing loop is about to cancel."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._at_close = ""
        add_close_callback(self._remember)
        core_of(bus).watch_blocks(self, "location")

    def stop(self) -> None:
        remove_close_callback(self._remember)
        core_of(self._bus).unwatch_blocks(self)

    def describe(self) -> str:
        """What waits now, and what did when the last loop closed."""
        return "\n".join(filter(None, [describe_waiting(self._bus), self._at_close]))

    def _remember(self, loop: object) -> None:
        if not isinstance(loop, asyncio.AbstractEventLoop):
            return  # a trio run's tasks have ended before it
        if tasks := _by_stack(list(asyncio.all_tasks(loop))):
            self._at_close = f"When the loop closed:\n{_describe(self._bus, tasks)}"


def describe_waiting(bus: Bus = default_bus) -> str:
    """The blocks in flight, and where each task of any loop waits. Empty if there is neither."""
    return _describe(bus, _by_stack(_all_tasks()))


def stack_of(task: Task) -> stacks.Stack:
    """Where a task waits or, if it is running on any thread, where it is."""
    coroutine = stacks.coroutine_of(task)
    is_running = getattr(coroutine, "cr_running", False)
    threads = threading.enumerate() if is_running else [threading.current_thread()]
    found = (stacks.task_frames(task, thread.ident or 0) for thread in threads)
    frames = max(found, key=len)
    return stacks.snapshot(frames)


def _all_tasks() -> list[Task]:
    """No library lists the tasks of all its loops, and this runs only once a test has failed."""
    trio = sys.modules.get("trio.lowlevel")
    classes = (asyncio.Task, trio.Task) if trio else (asyncio.Task,)
    return [
        each
        for each in gc.get_objects()
        if issubclass(type(each), classes) and not task_is_done(each) and not _is_abandoned(each)
    ]


def _is_abandoned(task: Task) -> bool:
    return isinstance(task, asyncio.Task) and task.get_loop().is_closed()


def _by_stack(tasks: list[Task]) -> dict[tuple[stacks.Line, ...], list[str]]:
    """The names of the tasks that wait at each stack, without the libraries' own."""
    names = defaultdict(list)
    for task in tasks:
        stack = stack_of(task)
        is_own = all(line.is_machinery for line in stack)
        if stack and not (is_own and stack[0].module.startswith(_OWN_TASKS)):
            names[tuple(stack)].append(task_name(task))
    return names


def _describe(bus: Bus, tasks: dict[tuple[stacks.Line, ...], list[str]]) -> str:
    blocks = in_flight(bus=bus)
    lines = [_describe_block(each) for each in blocks[:_SHOWN]]
    if len(blocks) > _SHOWN:
        lines.append(f"{len(blocks) - _SHOWN} more timed blocks are in flight.")
    for stack, names in list(tasks.items())[:_SHOWN]:
        more = f" (and {len(names) - 1} more like it)" if len(names) > 1 else ""
        lines += [f"Task {names[0]!r}{more} waits at:", stacks.describe(list(stack))["stack"]]
    if len(tasks) > _SHOWN:
        lines.append(f"Tasks wait at {len(tasks) - _SHOWN} more places.")
    return "\n".join(lines)


def _describe_block(block: InFlight) -> str:
    return f"In flight: {block}" + (f", begun at {block.location}" if block.location else "")
