"""Waiting for delivery: a flush, the end of `running()`, and exit."""

import contextlib
from collections.abc import Iterator, Sequence

from asyncmon._events.delivery.queued import QueuedTarget
from asyncmon._events.delivery.target import Call, Flush, Target, current_call, stopping
from asyncmon._events.delivery.tasks import TaskTarget
from asyncmon._events.router import Router, routers
from asyncmon._runtime import scheduler
from asyncmon._runtime.backlog import local
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.late import anyio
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
    """Whether no more than `told` writes have failed. Later flushes do not tell of these again."""
    failed = router.losses.failed_writes.value
    router.failed_writes_told = failed
    return failed <= told


def _wait_for_jobs(router: Router, deadline: Deadline) -> bool:
    is_read = router.device_reader.wait(deadline.left)
    is_dispatched = router.dispatcher.wait(deadline.left)
    return is_read and is_dispatched


@contextlib.contextmanager
def _flushing() -> Iterator[None]:
    """Mark a handler's call as flushing, so that two handlers never wait for each other."""
    call = current_call.get() or Call()
    call.is_flushing = True
    try:
        yield
    finally:
        call.is_flushing = False


@contextlib.contextmanager
def _requests(targets: Sequence[Target], blocking: bool) -> Iterator[list[Flush]]:
    """Ask each target to flush, and withdraw the requests afterwards."""
    requests = [target.request_flush(blocking) for target in targets]
    try:
        yield requests
    finally:
        for target, request in zip(targets, requests, strict=True):
            target.withdraw(request)


def _flush(router: Router, deadline: Deadline) -> bool:
    backlog = local.backlog
    backlog.run()  # what an interrupted dispatch left behind
    router.losses.announce()
    with _flushing():
        is_done = _wait_for_jobs(router, deadline)
        with _requests(router.routes.targets, blocking=True) as requests:
            for request in requests:
                request.answered.wait(request.is_answered, deadline.left)
    is_flushed = all(request.succeeded for request in requests)
    return is_done and is_flushed and not backlog.has_work()


async def _aflush(router: Router, deadline: Deadline, only: Target | None = None) -> bool:
    await anyio.lowlevel.checkpoint()
    loop = require_loop()
    local.backlog.run()
    router.losses.announce()
    with router.standing_in(), _flushing():
        is_read = await router.device_reader.until_done(deadline.left)
        is_dispatched = await router.dispatcher.until_done(deadline.left)
        targets = [only] if only else router.routes.targets
        with _requests(targets, blocking=False) as requests:
            for request in requests:
                await request.answered.until(request.is_answered, deadline.left)
    idle = [target for target in _leaving(router, loop) if target.call is None]
    await _until_gone(idle, loop, GRACE)
    is_flushed = all(request.succeeded for request in requests)
    return is_read and is_dispatched and is_flushed


def _leaving(router: Router, loop: Loop) -> list[TaskTarget]:
    return [target for target in router.async_targets() if target.is_leaving(loop)]


async def _until_gone(targets: list[TaskTarget], loop: Loop, timeout: float | None) -> bool:
    def gone() -> bool:
        return not any(target.is_leaving(loop) for target in targets)

    return await stopping.until(gone, timeout)


async def stop_tasks(targets: list[TaskTarget], loop: Loop, deadline: Deadline) -> None:
    """Wait for the tasks of handlers that `loop` no longer hosts, and cancel any that overstay."""
    if not await _until_gone(targets, loop, deadline.left):
        for target in targets:
            if target.host != loop:
                target.cancel_call(loop)
        await _until_gone(targets, loop, GRACE)


def _pending(router: Router) -> int:
    handlers = [target for target in router.routes.targets if isinstance(target, QueuedTarget)]
    return sum(handler.counts.statistics().pending for handler in handlers)


class Running:
    """The context manager behind `running()`. It holds no cancel scope across its body."""

    def __init__(self, router: Router, drain_timeout: float | None) -> None:
        self._router = router
        self._drain_timeout = drain_timeout

    async def __aenter__(self) -> None:
        self._loop = require_loop()
        self._router.start_running(self._loop)

    async def __aexit__(self, *exc_info: object) -> None:
        router = self._router
        deadline = Deadline(self._drain_timeout)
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
        if deadline.left != 0:
            return
        if left := _pending(self._router):
            warn(
                f"running() ended with {left} events undelivered after "
                f"drain_timeout={self._drain_timeout} s; they stay queued"
            )


def _shut_down(deadline: Deadline) -> None:
    scheduler.stop_keeping_time()
    _drain_all(deadline)
    _drain_all(deadline)  # what handlers have recorded while they drained
    targets = [target for router in routers for target in router.routes.targets]
    pending = {target: target.counts.statistics().pending for target in targets}
    _stop_all(targets, deadline)
    for router in routers:
        _report_undispatched(router)
    for target in targets:
        _report_at_exit(target, pending[target])


def _drain_all(deadline: Deadline) -> None:
    for router in routers:
        # In the background, since an inline handler that hangs must not hang the exit.
        closed = router.close_windows(in_background=True)
        deadline.extend(closed * _EXIT_SECONDS_A_WINDOW)
    for router in routers:
        for _ in range(_ROUNDS):
            if not _flush(router, deadline) or not _pending(router):
                break


def _stop_all(targets: list[Target], deadline: Deadline) -> None:
    for target in targets:
        if isinstance(target, TaskTarget):
            target.abandon(None)
        target.stop()
    timeout = max(deadline.left or 0, GRACE)
    stopping.wait(lambda: all(target.is_idle() for target in targets), timeout)


def _report_undispatched(router: Router) -> None:
    if left := router.device_reader.backlog() + router.dispatcher.backlog():
        warn_on_stderr(
            f"{left} events were not delivered to the dispatcher of closed windows: an inline "
            "handler or a device was still busy at the exit deadline"
        )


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
