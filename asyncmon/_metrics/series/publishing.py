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
from asyncmon._runtime import clock, native, scheduler
from asyncmon._runtime.backlog import Backlog, Delivery, Queue, local
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.loops import current_loop
from asyncmon._runtime.warn import warn_once

_READ_EVERY = 4096  # tensors, however small

# Seconds for another thread's batch, which an inline handler may hold up
_PATIENCE = 0.5
_PATIENCE_ON_LOOP = 0.02
_POLL = 0.0005


class Closing(msgspec.Struct, eq=False):
    """One occasion on which windows close. With a `lane`, it is the end of `step`."""

    step: int | None = None
    lane: tuple[str, ...] | None = None  # the globs that were given to `step()`
    in_background: bool = False


class _Publication(msgspec.Struct, eq=False):
    """A batch that waits on a thread's backlog, and the occasion that fills it."""

    closing: Closing
    batch: WindowBatch


class _Round(msgspec.Struct, eq=False):
    """A thread's deliveries, from a batch on until its backlog is empty."""

    backlog: Backlog
    is_stuck: bool = False  # it has been waited for in vain


class Publisher:
    def __init__(self, router: Router, step_marks: StepMarks) -> None:
        self._router = router
        self._step_marks = step_marks
        self.rank: int | None = None
        self.muted = False  # windows are not logged, as their samples go to a parent process
        self._on_device: set[Key] = set()  # the series that have had samples on a device
        self._unread: deque[unread.Unread] = deque()
        self._rounds: dict[int, _Round] = {}  # the latest of each thread that has closed windows

    def open_batch(self, closing: Closing) -> list[Window]:
        """Under the lock: the list to append closed windows to, which is published afterwards."""
        backlog = local.backlog
        later = backlog.later
        if later:
            # Many cells close in chunks, which share a batch while it is last on this backlog.
            _, last, _ = later[-1]
            if type(last) is _Publication and last.closing is closing:
                return last.batch.windows
        step = closing.step
        if closing.lane is None:
            step = self._step_marks.current(self._router.steps.latest)
        offset = clock.to_wall(0)
        shift = clock.shift_ns(offset)
        batch = WindowBatch([], offset, shift, step, closing.lane, self.rank, copy_context())
        thread = native.get_ident()
        latest = self._rounds.get(thread)
        if latest is None or latest.backlog is not backlog or not backlog.has_work():
            self._rounds[thread] = _Round(backlog)
        later.append((self._publish, _Publication(closing, batch), backlog.depth + 1))
        return batch.windows

    def wait_for_other_threads(self, may_block_loop: bool = False) -> None:
        """Briefly, until they have handed on the windows that they have closed so far."""
        is_on_loop = current_loop() is not None
        is_hurried = is_on_loop and not may_block_loop
        deadline = clock.Deadline(_PATIENCE_ON_LOOP if is_hurried else _PATIENCE)
        for thread, latest in self._rounds.copy().items():
            if thread == native.get_ident() or latest.is_stuck:
                continue
            while self._rounds.get(thread) is latest and latest.backlog.has_work():
                if not deadline.left:
                    latest.is_stuck = not is_on_loop  # its handler may be waiting for this loop
                    break
                native.sleep(_POLL)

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
        self._rounds.clear()

    def _read_soon(self) -> None:
        held = self._unread
        self._unread = deque()
        if held:
            self._router.device_reader.post(lambda: unread.read(list(held)))

    def _publish(self, publication: _Publication, queue: Queue) -> None:
        """The backlog calls it, with this entry at the head of `queue`."""
        closing = publication.closing
        batch = publication.batch
        router = self._router
        if self._on_device:
            on_device = {
                index
                for index, window in enumerate(batch.windows)
                if window.info.key in self._on_device
            }
            if on_device:
                self._split(batch, on_device, closing, queue)
                return
        if self.muted or not batch.windows or not router.routes.targets:
            return
        if closing.in_background or scheduler.is_current_thread():
            post = functools.partial(self._post, router.dispatcher)
            queue[0] = (post, [batch], 0)
        else:
            dispatch_batch(router.routes, batch, queue)

    def _split(
        self, batch: WindowBatch, on_device: set[int], closing: Closing, queue: Queue
    ) -> None:
        """Replace the entry with two, so that the host's windows do not wait for a device."""
        self._read_soon()
        host = batch.select([index for index in range(len(batch)) if index not in on_device])
        depth = local.backlog.depth
        post = functools.partial(self._post, self._router.device_reader)
        entries: list[Delivery] = [
            (post, [batch.select(sorted(on_device))], depth),
            (self._publish, _Publication(closing, host), depth),
        ]
        del queue[0]
        queue.extendleft(entries)

    def _post(self, jobs: JobQueue, once: list[WindowBatch], queue: Queue) -> None:
        """Hand a batch to `jobs`. The job takes it out of `once`, so posting twice does no harm."""
        left = once[:]  # a copy, as an earlier job may take the batch at any moment
        if left and not self.muted:
            job = functools.partial(self._dispatch_posted, once)
            self._router.post(jobs, job, len(left[0]))

    def _dispatch_posted(self, once: list[WindowBatch]) -> None:
        if once:
            backlog = local.backlog
            dispatch = functools.partial(dispatch_batch, self._router.routes)
            backlog.later.append((dispatch, once.pop(), 0))
            backlog.run()
