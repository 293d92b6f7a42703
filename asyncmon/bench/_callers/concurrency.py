"""Run tasks together, with errors passed on unwrapped."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

_STRAY_CANCELLATION = "a call ended in a cancellation, though the run was not cancelled"

AsyncWork = Callable[[], Awaitable[object]]


class Tasks:
    """Jobs that run at once. The first error cancels the others, and is raised as it is."""

    def __init__(self) -> None:
        self._group = anyio.create_task_group()
        self._errors: list[BaseException] = []
        self._unreturned = 0  # jobs that were added, and have not come to their end

    async def run(self, *jobs: AsyncWork) -> None:
        cancelled = anyio.get_cancelled_exc_class()
        try:
            async with self._group:
                for job in jobs:
                    self.add(job)
        except BaseExceptionGroup as wrapped:  # trio delivers Ctrl-C here.
            cancellations_last = sorted(
                wrapped.exceptions, key=lambda error: isinstance(error, cancelled)
            )
            self._errors[:0] = cancellations_last
        if self._errors:
            raise self._errors[0]
        if self._unreturned:  # A task group takes a child's cancellation for a normal end.
            await checkpoint_if_cancelled()
            raise RuntimeError(_STRAY_CANCELLATION)

    def add(self, job: AsyncWork) -> None:
        """Start one more, while `run` is under way."""
        self._group.start_soon(self._guard, job)
        self._unreturned += 1

    async def _guard(self, job: AsyncWork) -> None:
        try:
            await job()
            self._unreturned -= 1
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:  # asyncio would end the loop at a task's SystemExit.
            self._errors.append(error)
            self._group.cancel_scope.cancel()


def pass_on(error: BaseException) -> NoReturn:
    """Raise what ended another thread or task. Its cancellation must not pass for this task's."""
    if isinstance(error, anyio.get_cancelled_exc_class()):
        raise RuntimeError(_STRAY_CANCELLATION) from error
    raise error
