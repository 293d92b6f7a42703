"""What a test was waiting for when it failed: its timed blocks in flight, and its tasks."""

import asyncio
from collections import defaultdict

from asyncmon._bus import Bus, core_of, default_bus
from asyncmon._probes import stacks
from asyncmon._probes.in_flight import InFlight, in_flight
from asyncmon._probes.tasks import stack_of, tasks_of_all_loops
from asyncmon._runtime.loops import Task, task_name
from asyncmon.testing._guards.closing import add_close_callback, remove_close_callback
from asyncmon.testing._guards.owners import readable_tasks

_SHOWN = 20  # blocks, and different stacks of tasks
_OWN_TASKS = ("anyio.", "asyncmon.", "trio.")

_NamesByStack = dict[tuple[stacks.Line, ...], list[str]]


class WaitWatch:
    """Has timed blocks note their lines, and remembers what a closing loop is about to cancel."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._at_close = ""  # what waited when the last loop closed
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
        if tasks := _by_stack(readable_tasks(loop)):
            self._at_close = f"When the loop closed:\n{_describe(self._bus, tasks)}"


def describe_waiting(bus: Bus = default_bus) -> str:
    """The blocks in flight, and where each task of any loop waits. Empty if there is neither."""
    return _describe(bus, _by_stack(tasks_of_all_loops()))


def _by_stack(tasks: list[Task]) -> _NamesByStack:
    """The names of the tasks that wait at each stack, without the libraries' own."""
    names = defaultdict(list)
    for task in tasks:
        stack = stack_of(task)
        if stack and not _is_librarys_own(stack):
            names[tuple(stack)].append(task_name(task))
    return names


def _is_librarys_own(stack: stacks.Stack) -> bool:
    return stack[0].module.startswith(_OWN_TASKS) and all(line.is_machinery for line in stack)


def _describe(bus: Bus, tasks: _NamesByStack) -> str:
    blocks = in_flight(bus=bus)
    lines = [_describe_block(block) for block in blocks[:_SHOWN]]
    if len(blocks) > _SHOWN:
        lines.append(f"{len(blocks) - _SHOWN} more timed blocks are in flight.")
    for stack, (name, *others) in list(tasks.items())[:_SHOWN]:
        more = f" (and {len(others)} more like it)" if others else ""
        lines.append(f"Task {name!r}{more} waits at:")
        lines.append(stacks.describe(list(stack))["stack"])
    if len(tasks) > _SHOWN:
        lines.append(f"Tasks wait at {len(tasks) - _SHOWN} more places.")
    return "\n".join(lines)


def _describe_block(block: InFlight) -> str:
    text = f"In flight: {block}"
    if block.location:
        text += f", begun at {block.location}"
    return text
