"""Finding the tasks, threads, timed blocks and exceptions that a test leaves behind."""

import asyncio
import contextlib
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncmon._bus import Bus, core_of
from asyncmon._metrics.timers.blocks import Block
from asyncmon._probes import stacks
from asyncmon._probes.stacks import Origin
from asyncmon._probes.tasks import stack_of
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.loops import Task, current_loop, current_task, task_is_done, task_name
from asyncmon._runtime.patching import Function, Undo, replace
from asyncmon.testing._guards.closing import add_close_callback, loop_of, remove_close_callback
from asyncmon.testing._guards.owners import Owner, loop_classes
from asyncmon.testing._guards.patches import Patches
from asyncmon.testing._guards.places import describe_origin

LAST_TURNS = 20  # that a loop gets, for tasks that are about to end
_THREAD_GRACE = 0.1  # seconds, for threads that are about to end
_SHOWN = 10  # places


class _Leak(NamedTuple):
    subject: str  # such as "Task 'poller'"
    fault: str  # such as "is still running"
    origin: Origin | None
    # Not text yet: a finalizer may note a leak, and formatting there can break Python's parser.
    detail: stacks.Stack | BaseException | None


_watches: list["LeakWatch"] = []


class LeakWatch:
    """Follows what the calling code starts, until `stop`. It needs a `WaitWatch` on `bus`."""

    def __init__(self, bus: Bus) -> None:
        self._leaks: list[_Leak] = []
        self._reported: set[Task] = set()  # the tasks among the leaks
        self._core = core_of(bus)
        self._others_blocks = self._running_blocks()  # which are not the test's
        self._owner = Owner()
        _watches.append(self)
        _patches.acquire()
        add_close_callback(self._note_closing)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """What begins in this block is not the test's."""
        before = self._running_blocks()
        with self._owner.suspended():
            yield
        self._others_blocks |= self._running_blocks() - before

    def has_running_tasks(self) -> bool:
        owner = self._owner
        return bool(owner.trio_tasks) or any(map(owner.running_tasks, list(owner.loops)))

    def stop(self) -> list[str]:
        """Stop following, and describe what is left."""
        owner = self._owner
        try:
            if owner.threads:
                self._note_threads()
            for loop in list(owner.loops):
                if owner.asyncio_tasks or not loop.is_closed():
                    self._note_asyncio_tasks(loop)
            for task in list(owner.trio_tasks):
                self._note_trio_task(task)
            self._note_unseen_exceptions()
            self._note_blocks()
        finally:
            remove_close_callback(self._note_closing)
            _patches.release()
            _watches.remove(self)
            owner.stop()
        return _describe(self._leaks) if self._leaks else []

    def takes_complaint(self, task: asyncio.Task[Any], message: object) -> bool:
        """Note a task of the test's that asyncio frees unfinished, or with its error unseen."""
        origin = self._owner.origin(task)
        if origin is None:
            return False
        if str(message).endswith(" exception was never retrieved"):
            self._note_exception(task, origin)
        elif message == "Task was destroyed but it is pending!":
            self._note_task(task, origin, "was garbage-collected before it ended")
        else:
            return False
        return True

    def _note_closing(self, loop: Any) -> None:
        """Note what is left on a loop, before that cancels it."""
        if isinstance(loop, asyncio.AbstractEventLoop):
            self._note_asyncio_tasks(loop)
        for task in list(self._owner.trio_tasks):
            if loop_of(task) is loop:
                self._note_trio_task(task)
        if self._reported:
            self._note_blocks(of_leaked_tasks=True)

    def _note_trio_task(self, task: Task) -> None:
        status = task._cancel_status  # noqa: SLF001 (trio tells only the task itself)
        if not status or status.effectively_cancelled:
            return
        origin = self._owner.origin(task)
        if origin is not None:
            self._note_task(task, origin, "is still running")

    def _note_asyncio_tasks(self, loop: asyncio.AbstractEventLoop) -> None:
        """Note the tasks that are left, after a few last turns if the loop can be run from here."""
        owner = self._owner
        if loop not in owner.loops:
            return
        tasks = owner.running_tasks(loop)
        if not tasks:
            return
        can_run = not (loop.is_running() or loop.is_closed() or current_loop())
        if can_run:
            for _ in range(LAST_TURNS):
                loop.call_soon(loop.stop)
                loop.run_forever()
                if all(task.done() for task in tasks):
                    tasks = owner.running_tasks(loop)  # they may have started others
                    if not tasks:
                        return
        tasks = owner.running_tasks(loop)
        for task, origin in tasks.items():
            if not task.cancelling():
                self._note_task(task, origin, "is still running")
            elif can_run:  # otherwise it has had no chance to end
                self._note_task(task, origin, "was cancelled, but has not ended")

    def _note_task(self, task: Task, origin: Origin, fault: str) -> None:
        if task not in self._reported and task is not current_task():
            self._reported.add(task)
            self._leaks.append(_Leak(f"Task {task_name(task)!r}", fault, origin, stack_of(task)))

    def _note_unseen_exceptions(self) -> None:
        tasks = [reference() for reference in list(self._owner.asyncio_tasks)]
        for task in tasks:
            # Nothing public tells whether an exception was retrieved, without retrieving it.
            if task is None or not task._log_traceback:  # noqa: SLF001
                continue
            origin = self._owner.origin(task)
            if origin is not None:
                self._note_exception(task, origin)

    def _note_exception(self, task: asyncio.Task[Any], origin: Origin) -> None:
        error = task.exception()
        fault = f"raised {type(error).__name__}, which nobody retrieved"
        self._leaks.append(_Leak(f"Task {task_name(task)!r}", fault, origin, error))

    def _running_blocks(self) -> set[Block | None]:
        return {flight.block for flight in self._core.in_flight()}

    def _note_blocks(self, of_leaked_tasks: bool = False) -> None:
        """Note the test's timed blocks that are open, or only those in the tasks noted so far."""
        for flight in self._core.in_flight():
            block = flight.block
            if block is None or block in self._others_blocks or not block.location:
                continue
            task = block.task
            context = block.context
            if task not in self._reported and (of_leaked_tasks or self._is_ending(task)):
                continue
            if context is not None and self._owner.owns(context, task, block.thread_id or 0):
                file, _, line = block.location.rpartition(":")
                subject = f"The timed block {flight.name!r}"
                self._leaks.append(_Leak(subject, "has not ended", (file, int(line)), None))
                flight.timer.cancel()  # or it would be in flight in all later tests

    def _is_ending(self, task: Task | None) -> bool:
        """Whether it is a task of the test's that still runs. If no leak, it was cancelled."""
        return (
            task is not None
            and task is not current_task()
            and self._owner.origin(task) is not None
            and not task_is_done(task)
        )

    def _note_threads(self) -> None:
        deadline = Deadline(_THREAD_GRACE)
        for thread, origin in list(self._owner.threads.items()):
            if thread.daemon or not thread.is_alive() or thread is threading.current_thread():
                continue
            thread.join(deadline.left)
            if thread.is_alive() and thread.ident is not None:
                whole = stacks.snapshot(stacks.thread_frames(thread.ident))
                stack = stacks.inside_runner(whole)
                subject = f"Thread {thread.name!r}"
                self._leaks.append(_Leak(subject, "is still running", origin, stack))


def _install() -> Iterator[Undo]:
    for loop_class in loop_classes():
        yield replace(loop_class, "call_exception_handler", _around_complaint)


def _around_complaint(call_exception_handler: Function) -> Function:
    def warn(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        task = _task_in(context)
        if isinstance(task, asyncio.Task):
            for watch in _watches[::-1]:  # the innermost first
                if watch.takes_complaint(task, context.get("message")):
                    return
        call_exception_handler(loop, context)

    return warn


def _task_in(complaint: dict[str, Any]) -> object:
    """What asyncio complains of. `gather` takes over the exception of a task that it holds."""
    future = complaint.get("future", complaint.get("task"))
    for task in getattr(future, "_children", ()):
        if task.done() and not task.cancelled() and task.exception() is complaint.get("exception"):
            return task
    return future


_patches = Patches(_install)


def _describe(leaks: list[_Leak]) -> list[str]:
    """One paragraph for all that went the same way from the same line."""
    groups = defaultdict(list)
    for leak in leaks:
        groups[leak.fault, leak.origin].append(leak)
    shown = list(groups.values())[:_SHOWN]
    paragraphs = [_describe_group(group) for group in shown]
    if len(groups) > _SHOWN:
        paragraphs.append(f"There are leaks from {len(groups) - _SHOWN} more places.")
    return paragraphs


def _describe_group(group: list[_Leak]) -> str:
    first, *others = group
    text = first.subject
    if others:
        text += f" (and {len(others)} more like it)"
    text += f" {first.fault}."
    if first.origin:
        text += f" It began at {describe_origin(first.origin)}"
    if isinstance(first.detail, BaseException):
        text += "\n" + "".join(traceback.format_exception(first.detail)).rstrip()
    elif first.detail:
        text += "\nIt waits at:\n" + stacks.describe(first.detail)["stack"]
    return text
