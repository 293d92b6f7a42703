"""Getting closed windows from under the lock to the handlers.

Invariant: a batch is on its thread's backlog before its first window is closed, so a window that
has left its cell is published even if Ctrl-C lands. The windows of a series that has been on a
device all go through the device reader, and so stay in order.
"""

import functools
from collections import deque
from contextvars import copy_context

import msgspec

from asyncmon._events.delivery.dispatch import dispatch_batch
from asyncmon._events.names import DROPPED_EVENT, STEP_EVENT
from asyncmon._events.router import Router
from asyncmon._metrics.series import unread
from asyncmon._metrics.series.cell import Window
from asyncmon._metrics.series.info import Key
from asyncmon._metrics.series.step_marks import StepMarks
from asyncmon._metrics.series.window_batch import WindowBatch
from asyncmon._runtime import clock, scheduler
from asyncmon._runtime.backlog import Entry, Queue, local
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.warn import warn_once

_READ_EVERY = 4096  # tensors, however small


class Closing(msgspec.Struct, eq=False):
    """One occasion on which windows close. With a `lane`, it is the end of `step`."""

    step: int | None = None
    lane: tuple[str, ...] | None = None
    in_background: bool = False


class Publisher:
    def __init__(self, router: Router, step_marks: StepMarks) -> None:
        self._router = router
        self._step_marks = step_marks
        self.rank: int | None = None
        self.muted = False  # windows are not logged, as their samples go to a parent process
        self._on_device: set[Key] = set()
        self._unread: deque[unread.Unread] = deque()

    def collector(self, closing: Closing) -> list[Window]:
        """Under the lock: the list to append closed windows to, which is published afterwards."""
        backlog = local.backlog
        later = backlog.later
        if later and type(last := later[-1][1]) is tuple and last[0] is closing:
            windows: list[Window] = last[1].windows
            return windows
        step = closing.step
        if closing.lane is None:
            step = self._step_marks.current(self._router.steps.latest)
        offset = clock.to_wall(0)
        shift = clock.shift_ns(offset)
        batch = WindowBatch([], offset, shift, step, closing.lane, self.rank, copy_context())
        later.append((self._publish, (closing, batch), backlog.depth + 1))
        return batch.windows

    def announce_step(self, step: int, match: list[str] | None) -> None:
        """Log `asyncmon.step`, after the windows that are on this thread's backlog."""
        event = self._router.own_event(STEP_EVENT, {"step": step, "match": match})
        publish = functools.partial(self._router.publish, event)

        def after_windows() -> None:
            if self._router.device_reader.is_behind():
                self._router.post(self._router.device_reader, publish)
            else:
                publish()

        local.backlog.call_later(after_windows)

    def has_device_room(self, name: str, count: int) -> bool:
        """Whether more may be held on the device. If not, `count` samples count as dropped."""
        if (reason := unread.refusal()) is None:
            return True
        self._router.losses.add(DROPPED_EVENT, "device samples", count)
        warn_once(reason, f"samples of {name!r} are being dropped: {reason}")
        return False

    def note_held(self, key: Key, held: unread.Unread) -> None:
        self._on_device.add(key)
        self._unread.append(held)
        if unread.held_bytes() > unread.READ_ABOVE or len(self._unread) >= _READ_EVERY:
            local.backlog.call_later(self._read_soon)

    def forget_samples(self) -> None:
        self._on_device.clear()
        self._unread.clear()

    def _read_soon(self) -> None:
        held, self._unread = self._unread, deque()
        if held:
            self._router.device_reader.post(lambda: unread.read(list(held)))

    def _publish(self, job: tuple[Closing, WindowBatch], queue: Queue) -> None:
        closing, batch = job
        router = self._router
        if self._on_device:
            keys = self._on_device
            theirs = [index for index, each in enumerate(batch.windows) if each.info.key in keys]
            if theirs:
                self._split(batch, set(theirs), closing, queue)
                return
        if self.muted or not batch.windows or not router.routes.targets:
            return
        if closing.in_background or scheduler.is_current_thread():
            queue[0] = functools.partial(self._post, router.dispatcher), [batch], 0
        else:
            dispatch_batch(router.routes, batch, queue)

    def _split(
        self, batch: WindowBatch, on_device: set[int], closing: Closing, queue: Queue
    ) -> None:
        """The host's windows need not wait for a device."""
        self._read_soon()
        host = batch.select([index for index in range(len(batch)) if index not in on_device])
        depth = local.backlog.depth
        post = functools.partial(self._post, self._router.device_reader)
        entries: list[Entry] = [
            (post, [batch.select(sorted(on_device))], depth),
            (self._publish, (closing, host), depth),
        ]
        del queue[0]
        queue.extendleft(entries)

    def _post(self, jobs: JobQueue, once: list[WindowBatch], queue: Queue) -> None:
        """The job takes the batch out of `once`, so posting it twice does no harm."""
        for batch in [] if self.muted else once[:]:
            self._router.post(jobs, functools.partial(self._dispatch_posted, once), len(batch))

    def _dispatch_posted(self, once: list[WindowBatch]) -> None:
        if once:
            backlog = local.backlog
            backlog.later.append(
                (functools.partial(dispatch_batch, self._router.routes), once.pop(), 0)
            )
            backlog.run()
