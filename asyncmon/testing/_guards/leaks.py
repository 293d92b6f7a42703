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
from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.loops import Task, current_loop, current_task, task_is_done, task_name
from asyncmon._runtime.patching import Function, Undo, replace
from asyncmon.testing._guards.closing import add_close_callback, loop_of, remove_close_callback
from asyncmon.testing._guards.faults import Fault
from asyncmon.testing._guards.owners import Owner, WeakBag, loop_classes
from asyncmon.testing._guards.patches import Patches
from asyncmon.testing._guards.places import describe_origin

LAST_TURNS = 20  # that a loop gets, for tasks that are about to end
_THREAD_GRACE = 0.1  # seconds, for threads and their loops' tasks that are about to end
_POLL = 0.001  # seconds
_SUBJECTS = {
    "future": "A future",
    "task": "Task {!r}",
    "thread": "Thread {!r}",
    "timed block": "The timed block {!r}",
}


class _Leak(NamedTuple):
    what: str  # such as "task"
    name: str | None
    fault: str  # such as "is still running"
    origin: Origin | None
    # Not text yet: a finalizer may note a leak, and formatting there can break Python's parser.
    # Nor an exception, which would keep its frames' variables alive.
    detail: stacks.Stack | traceback.TracebackException | None


_watches: list["LeakWatch"] = []


class LeakWatch:
    """Follows what the calling code starts, until `stop`. It needs a `WaitWatch` on `bus`.

    If it `only_looks`, it gives no loop any last turns, and ends no timed block.
    """

    def __init__(self, bus: Bus, only_looks: bool = False) -> None:
        self._only_looks = only_looks
        self._leaks: list[_Leak] = []
        self._reported: WeakBag[Task] = WeakBag()  # the tasks among the leaks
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
        return bool(owner.trio_tasks) or any(map(owner.running_tasks, owner.loops))

    def stop(self) -> list[Fault]:
        """Stop following, and tell what is left."""
        owner = self._owner
        try:
            deadline = Deadline(_THREAD_GRACE)
            self._note_threads(deadline)
            while self._has_tasks_on_other_threads() and deadline.left:
                native.sleep(_POLL)
            for loop in owner.loops:
                if any(owner.futures) or not loop.is_closed():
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
        return _as_faults(self._leaks)

    def notes_complaint(self, future: asyncio.Future[Any], message: object) -> bool:
        """Note a future of the test's that asyncio frees unfinished, or with its error unseen."""
        origin = self._owner.origin(future)
        if origin is None:
            return False
        if str(message).endswith(" exception was never retrieved"):
            self._note_exception(future, origin)
        elif message == "Task was destroyed but it is pending!":
            self._note_task(future, origin, "was garbage-collected before it ended")
        return True

    def _has_tasks_on_other_threads(self) -> bool:
        """One that has just handed the test its result may need a moment to end."""
        owner = self._owner
        own = current_loop()
        for loop in owner.loops:
            is_elsewhere = loop.is_running() and (own is None or loop is not own.native)
            if is_elsewhere and owner.running_tasks(loop):
                return True
        return own is None and any(map(_is_uncancelled, list(owner.trio_tasks)))

    def _note_closing(self, loop: Any) -> None:
        """Note what is left on a loop, before that cancels it."""
        if isinstance(loop, asyncio.AbstractEventLoop):
            self._note_asyncio_tasks(loop)
        for task in list(self._owner.trio_tasks):
            if loop_of(task) is loop:
                self._note_trio_task(task)
        if any(self._reported):
            self._note_blocks(of_leaked_tasks=True)

    def _note_trio_task(self, task: Task) -> None:
        origin = self._owner.origin(task)
        if origin is not None and _is_uncancelled(task):
            self._note_task(task, origin, "is still running")

    def _note_asyncio_tasks(self, loop: asyncio.AbstractEventLoop) -> None:
        """Note the tasks that are left, after a few last turns if the loop can be run from here."""
        owner = self._owner
        if loop not in owner.loops:
            return
        tasks = owner.running_tasks(loop)
        if not tasks:
            return
        can_run = not (self._only_looks or loop.is_running() or loop.is_closed() or current_loop())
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
            self._leaks.append(_Leak("task", task_name(task), fault, origin, stack_of(task)))

    def _note_unseen_exceptions(self) -> None:
        for future in self._owner.futures:
            # Nothing public tells whether an exception was retrieved, without retrieving it.
            if not future._log_traceback:  # noqa: SLF001
                continue
            origin = self._owner.origin(future)
            if origin is not None:
                self._note_exception(future, origin)

    def _note_exception(self, future: asyncio.Future[Any], origin: Origin) -> None:
        error = future._exception  # noqa: SLF001 (after `exception()`, asyncio would not report it)
        assert error is not None
        fault = f"raised {type(error).__name__}, which nobody retrieved"
        detail = traceback.TracebackException.from_exception(error, lookup_lines=False)
        if isinstance(future, asyncio.Task):
            self._leaks.append(_Leak("task", task_name(future), fault, origin, detail))
        else:
            self._leaks.append(_Leak("future", None, fault, origin, detail))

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
            is_reported = task is not None and task in self._reported
            if not is_reported and (of_leaked_tasks or self._is_ending(task)):
                continue
            if context is not None and self._owner.owns(context, task, block.thread_id or 0):
                file, _, line = block.location.rpartition(":")
                origin = file, int(line)
                self._leaks.append(_Leak("timed block", flight.name, "has not ended", origin, None))
                self._others_blocks.add(block)  # so that it is noted once
                if not self._only_looks:
                    flight.timer.cancel()  # or it would be in flight in all later tests

    def _is_ending(self, task: Task | None) -> bool:
        """Whether it is a task of the test's that still runs. If no leak, it was cancelled."""
        return (
            task is not None
            and task is not current_task()
            and self._owner.origin(task) is not None
            and not task_is_done(task)
        )

    def _note_threads(self, deadline: Deadline) -> None:
        for thread, origin in list(self._owner.threads.items()):
            if thread.daemon or not thread.is_alive() or thread is threading.current_thread():
                continue
            thread.join(deadline.left)
            if thread.is_alive() and thread.ident is not None:
                whole = stacks.snapshot(stacks.thread_frames(thread.ident))
                stack = stacks.inside_runner(whole)
                self._leaks.append(_Leak("thread", thread.name, "is still running", origin, stack))


def _is_uncancelled(trio_task: Task) -> bool:
    status = trio_task._cancel_status  # noqa: SLF001 (trio tells only the task itself)
    return bool(status) and not status.effectively_cancelled


def _install() -> Iterator[Undo]:
    for loop_class in loop_classes():
        yield replace(loop_class, "call_exception_handler", _around_complaint)


def _around_complaint(call_exception_handler: Function) -> Function:
    def warn(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        future = _future_in(context)
        if isinstance(future, asyncio.Future):
            for watch in _watches[::-1]:  # the innermost first
                if watch.notes_complaint(future, context.get("message")):
                    break
        call_exception_handler(loop, context)

    return warn


def _future_in(complaint: dict[str, Any]) -> object:
    """What asyncio complains of. `gather` takes over the exception of a task that it holds."""
    future = complaint.get("future", complaint.get("task"))
    for task in getattr(future, "_children", ()):
        if task.done() and not task.cancelled() and task.exception() is complaint.get("exception"):
            return task
    return future


_patches = Patches(_install)


def _as_faults(leaks: list[_Leak]) -> list[Fault]:
    """One for all that went the same way from the same line."""
    groups = defaultdict(list)
    for leak in leaks:
        groups[leak.what, leak.fault, leak.origin].append(leak)
    faults = []
    for (what, fault, origin), group in groups.items():
        file, line = origin or (None, None)
        faults.append(Fault(f"a {what} {fault}", file, line, _describe(group)))
    return faults


def _describe(group: list[_Leak]) -> str:
    first, *others = group
    text = _SUBJECTS[first.what].format(first.name)
    if others:
        text += f" (and {len(others)} more like it)"
    text += f" {first.fault}."
    if first.origin:
        text += f" It began at {describe_origin(first.origin)}"
    if isinstance(first.detail, traceback.TracebackException):
        text += "\n" + "".join(first.detail.format()).rstrip()
    elif first.detail:
        text += "\nIt waits at:\n" + stacks.describe(first.detail)["stack"]
    return text
