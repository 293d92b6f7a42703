"""Waiting for delivery: a flush, the end of `running()`, and exit."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import anyio

from asyncmon._events.dispatch import local
from asyncmon._events.queued import QueuedTarget
from asyncmon._events.router import Router, routers
from asyncmon._events.target import Call, Flush, Target, current_call, progress
from asyncmon._events.tasks import TaskTarget
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.complaints import complain, complain_at_exit
from asyncmon._runtime.lifecycle import at_exit
from asyncmon._runtime.loops import Loop, current_loop, require_loop

DRAIN_TIMEOUT = 5.0
GRACE = 0.25  # seconds, past a deadline, for a call that is just starting or ending
_ROUNDS = 8  # a drain repeats for what handlers log meanwhile, but a busy producer must not hold it


def _stages(router: Router, only: Target | None = None) -> Iterator[Sequence[Target]]:
    yield [router.reader, router.courier]
    yield router.routes.targets if only is None else [only]


@contextlib.contextmanager
def _requests(targets: Sequence[Target], blocking: bool) -> Iterator[list[Flush]]:
    call = current_call.get() or Call()
    call.is_flushing = True
    flushes = [target.request_flush(blocking) for target in targets]
    try:
        yield flushes
    finally:
        call.is_flushing = False
        for target, request in zip(targets, flushes, strict=True):
            if isinstance(target, QueuedTarget):
                target.withdraw(request)


def _answered(flushes: list[Flush]) -> Callable[[], bool]:
    return lambda: all(each.succeeded is not None for each in flushes)


def flush_targets(targets: Sequence[Target], deadline: Deadline) -> bool:
    with _requests(targets, blocking=True) as flushes:
        progress.wait(_answered(flushes), deadline.left)
        return all(each.succeeded for each in flushes)


def flush(router: Router, deadline: Deadline) -> bool:
    if not local.turn.busy:
        local.turn.catch_up()  # what an interrupted dispatch left behind
    router.losses.announce()
    results = [flush_targets(targets, deadline) for targets in _stages(router)]
    return all(results) and not local.turn.backlog


def flush_couriers(deadline: Deadline | None = None) -> None:
    """Wait until every bus has dispatched the windows that are closed."""
    deadline = deadline or Deadline(DRAIN_TIMEOUT)
    for router in routers:
        flush_targets(next(_stages(router)), deadline)


async def aflush(router: Router, deadline: Deadline, only: Target | None = None) -> bool:
    await anyio.lowlevel.checkpoint()
    loop = require_loop()
    complete = True
    router.losses.announce()
    with router.standing_in():
        for targets in _stages(router, only):
            with _requests(targets, blocking=False) as flushes:
                await progress.until(_answered(flushes), deadline.left)
                complete &= all(each.succeeded for each in flushes)
    idle = [each for each in _leaving(router, loop) if each.call is None]
    await _until_gone(idle, loop, GRACE)
    return complete


def _leaving(router: Router, loop: Loop) -> list[TaskTarget]:
    return [each for each in router.async_targets() if each.runs_on(loop) and each.host != loop]


async def _until_gone(targets: list[TaskTarget], loop: Loop, timeout: float | None) -> bool:
    def gone() -> bool:
        return not any(each.runs_on(loop) and each.host != loop for each in targets)

    return await progress.until(gone, timeout)


async def see_off(targets: list[TaskTarget], loop: Loop, deadline: Deadline) -> None:
    """Wait for the tasks of handlers that `loop` no longer hosts, and cancel any that overstay."""
    if not await _until_gone(targets, loop, deadline.left):
        for target in targets:
            if target.host != loop:
                target.cancel_call(loop)
        await _until_gone(targets, loop, GRACE)


def _backlog(router: Router) -> int:
    handlers = (each for each in router.routes.targets if isinstance(each, QueuedTarget))
    return sum(each.ledger.statistics().pending for each in handlers)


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
                    router.close_windows(True)
                await self._drain(deadline)
            finally:
                leaving.remove(self)
                router.stop_running(self._loop)
            await see_off(_leaving(router, self._loop), self._loop, deadline)

    async def _drain(self, deadline: Deadline) -> None:
        for _ in range(_ROUNDS):
            if not await aflush(self._router, deadline) or not _backlog(self._router):
                break
        if deadline.left == 0 and (left := _backlog(self._router)):
            complain(
                f"running() ended with {left} events undelivered after "
                f"drain_timeout={self._drain_timeout} s; they stay queued"
            )


def _shut_down(deadline: Deadline) -> None:
    for _ in range(2):  # the second time is for what handlers record while they drain
        for router in routers:
            router.close_windows(False)  # an inline handler that hangs must not hang the exit
        for router in routers:
            for _ in range(_ROUNDS):
                if not flush(router, deadline) or not _backlog(router):
                    break
    targets = [each for router in routers for stage in _stages(router) for each in stage]
    pending = {each: each.ledger.statistics().pending for each in targets}
    for target in targets:
        if isinstance(target, TaskTarget):
            target.abandon(None)
        target.stop()
    progress.wait(lambda: all(each.is_idle() for each in targets), max(deadline.left or 0, GRACE))
    for target in targets:
        _report_at_exit(target, pending[target])


def _report_at_exit(target: Target, pending_before: int) -> None:
    owner = target.ledger.owner
    if isinstance(target, TaskTarget) and pending_before:
        complain_at_exit(
            f"{pending_before} events were not delivered to {owner}: it is async, and its loop is "
            "gone; log them inside `async with asyncmon.running():`, with a drain_timeout that is "
            "long enough, or `await asyncmon.aflush()`"
        )
    elif not target.is_idle():
        complain_at_exit(
            f"{target.ledger.statistics().pending} events were not delivered to {owner}: "
            "it was still busy at the exit deadline"
        )
    else:
        target.ledger.report_totals()
    target.abandon(None)


at_exit(_shut_down)
