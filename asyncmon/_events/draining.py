"""Waiting for delivery: a flush, the end of `running()`, and exit."""

import contextlib
from collections.abc import Iterator, Sequence

import anyio

from asyncmon._events.delivery.queued import QueuedTarget
from asyncmon._events.delivery.target import Call, Flush, Target, current_call, stopping
from asyncmon._events.delivery.tasks import TaskTarget
from asyncmon._events.router import Router, routers
from asyncmon._runtime import scheduler
from asyncmon._runtime.backlog import local
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Phase, at_exit
from asyncmon._runtime.loops import Loop, current_loop, require_loop
from asyncmon._runtime.warn import until_warned, wait_for_warnings, warn, warn_on_stderr

DRAIN_TIMEOUT = 5.0
GRACE = 0.25  # seconds, past a deadline, for a call that is just starting or ending
_EXIT_SECONDS_A_WINDOW = 2e-4  # on top of the deadline, so that the most series allowed all fit
_ROUNDS = 8  # a drain repeats for what handlers log meanwhile, but a busy producer must not hold it


def flush(router: Router, deadline: Deadline) -> bool:
    """Whether all that was logged so far is handled, and no write failed since the last flush."""
    told = router.failed_writes_told
    is_done = _flush(router, deadline)
    wait_for_warnings(deadline)
    return _all_written(router, told) and is_done


async def aflush(router: Router, deadline: Deadline, only: Target | None = None) -> bool:
    told = router.failed_writes_told
    is_done = await _aflush(router, deadline, only)
    await until_warned(deadline)
    return _all_written(router, told) and is_done


def wait_for_dispatch(deadline: Deadline | None = None) -> None:
    """Wait until every bus has handed its closed windows to its handlers."""
    deadline = deadline or Deadline(DRAIN_TIMEOUT)
    for router in routers:
        _wait_for_jobs(router, deadline)


def _all_written(router: Router, told: int) -> bool:
    router.failed_writes_told = failed = router.losses.failed_writes.value
    return failed <= told


def _wait_for_jobs(router: Router, deadline: Deadline) -> bool:
    return router.device_reader.wait(deadline.left) & router.dispatcher.wait(deadline.left)


@contextlib.contextmanager
def _flushing() -> Iterator[None]:
    """Note it on a handler's call, so that two handlers never wait for each other."""
    call = current_call.get() or Call()
    call.is_flushing = True
    try:
        yield
    finally:
        call.is_flushing = False


@contextlib.contextmanager
def _requests(targets: Sequence[Target], blocking: bool) -> Iterator[list[Flush]]:
    flushes = [target.request_flush(blocking) for target in targets]
    try:
        yield flushes
    finally:
        for target, request in zip(targets, flushes, strict=True):
            target.withdraw(request)


def _flush(router: Router, deadline: Deadline) -> bool:
    backlog = local.backlog
    backlog.run()  # what an interrupted dispatch left behind
    router.losses.announce()
    with _flushing():
        is_done = _wait_for_jobs(router, deadline)
        with _requests(router.routes.targets, blocking=True) as flushes:
            for each in flushes:
                each.answered.wait(each.is_answered, deadline.left)
    return is_done and all(each.succeeded for each in flushes) and not backlog.has_work()


async def _aflush(router: Router, deadline: Deadline, only: Target | None = None) -> bool:
    await anyio.lowlevel.checkpoint()
    loop = require_loop()
    local.backlog.run()
    router.losses.announce()
    with router.standing_in(), _flushing():
        is_done = await router.device_reader.until_done(deadline.left)
        is_done &= await router.dispatcher.until_done(deadline.left)
        with _requests([only] if only else router.routes.targets, blocking=False) as flushes:
            for each in flushes:
                await each.answered.until(each.is_answered, deadline.left)
    idle = [each for each in _leaving(router, loop) if each.call is None]
    await _until_gone(idle, loop, GRACE)
    return is_done and all(each.succeeded for each in flushes)


def _leaving(router: Router, loop: Loop) -> list[TaskTarget]:
    return [each for each in router.async_targets() if each.runs_on(loop) and each.host != loop]


async def _until_gone(targets: list[TaskTarget], loop: Loop, timeout: float | None) -> bool:
    def gone() -> bool:
        return not any(each.runs_on(loop) and each.host != loop for each in targets)

    return await stopping.until(gone, timeout)


async def stop_tasks(targets: list[TaskTarget], loop: Loop, deadline: Deadline) -> None:
    """Wait for the tasks of handlers that `loop` no longer hosts, and cancel any that overstay."""
    if not await _until_gone(targets, loop, deadline.left):
        for target in targets:
            if target.host != loop:
                target.cancel_call(loop)
        await _until_gone(targets, loop, GRACE)


def _pending(router: Router) -> int:
    handlers = (each for each in router.routes.targets if isinstance(each, QueuedTarget))
    return sum(each.counts.statistics().pending for each in handlers)


class Running:
    """The context manager behind `running()`. It holds no cancel scope across its body."""

    def __init__(self, router: Router, drain_timeout: float | None) -> None:
        self._router = router
        self._drain_timeout = drain_timeout

    async def __aenter__(self) -> None:
        self._loop = require_loop()
        self._router.start_running(self._loop)

    async def __aexit__(self, *exc_info: object) -> None:
        router, deadline = self._router, Deadline(self._drain_timeout)
        if current_loop() is None:  # the garbage collector is closing an abandoned coroutine
            router.stop_running(self._loop)
            return
        with anyio.CancelScope(shield=True):
            leaving = router.leaving
            leaving.append(self)
            try:
                if len(leaving) >= len(router.running):
                    router.close_windows()
                await self._drain(deadline)
            finally:
                leaving.remove(self)
                router.stop_running(self._loop)
            await stop_tasks(_leaving(router, self._loop), self._loop, deadline)
            await until_warned(Deadline(None))

    async def _drain(self, deadline: Deadline) -> None:
        for _ in range(_ROUNDS):
            if not await _aflush(self._router, deadline) or not _pending(self._router):
                break
        if deadline.left == 0 and (left := _pending(self._router)):
            warn(
                f"running() ended with {left} events undelivered after "
                f"drain_timeout={self._drain_timeout} s; they stay queued"
            )


def _shut_down(deadline: Deadline) -> None:
    scheduler.stop_keeping_time()
    for _ in range(2):  # the second time is for what handlers record while they drain
        for router in routers:
            # In the background, since an inline handler that hangs must not hang the exit.
            deadline.extend(router.close_windows(in_background=True) * _EXIT_SECONDS_A_WINDOW)
        for router in routers:
            for _ in range(_ROUNDS):
                if not _flush(router, deadline) or not _pending(router):
                    break
    targets = [each for router in routers for each in router.routes.targets]
    pending = {each: each.counts.statistics().pending for each in targets}
    for target in targets:
        if isinstance(target, TaskTarget):
            target.abandon(None)
        target.stop()
    stopping.wait(lambda: all(each.is_idle() for each in targets), max(deadline.left or 0, GRACE))
    for router in routers:
        if left := router.device_reader.backlog() + router.dispatcher.backlog():
            warn_on_stderr(
                f"{left} events were not delivered to the dispatcher of closed windows: an inline "
                "handler or a device was still busy at the exit deadline"
            )
    for target in targets:
        _report_at_exit(target, pending[target])


def _report_at_exit(target: Target, pending_before: int) -> None:
    owner = target.counts.owner
    if isinstance(target, TaskTarget) and pending_before:
        warn_on_stderr(
            f"{pending_before} events were not delivered to {owner}: it is async, and its loop is "
            "gone; log them inside `async with asyncmon.running():`, with a drain_timeout that is "
            "long enough, or `await asyncmon.aflush()`"
        )
    elif not target.is_idle():
        warn_on_stderr(
            f"{target.counts.statistics().pending} events were not delivered to {owner}: "
            "it was still busy at the exit deadline"
        )
    else:
        target.counts.report_totals()
    target.abandon(None)


at_exit(Phase.HANDLERS, _shut_down)
