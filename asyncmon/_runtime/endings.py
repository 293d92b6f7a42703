"""How a block or a process ended. Pass the `Outcome` on, and never classify an exception again."""

import asyncio
import sys
from typing import Literal, NamedTuple

from asyncmon._runtime.lifecycle import Layer, after_fork

Status = Literal["ok", "failed", "cancelled", "terminated"]


class Outcome(NamedTuple):
    status: Status
    error: BaseException | None = None
    """What was raised, if it failed."""
    signal: str | None = None
    """The name of the signal that terminated it."""
    program: str | None = None
    """The program that terminated it, by taking its process over."""

    @property
    def is_ok(self) -> bool:
        return self.status == "ok"


OK = Outcome("ok")
CANCELLED = Outcome("cancelled")

_of_process: list[Outcome] = []  # the first counts


def outcome_of(error: BaseException | None) -> Outcome:
    """How a block ended that `error` left."""
    if error is None or isinstance(error, GeneratorExit):
        return OK
    if isinstance(error, BaseExceptionGroup):
        return _of_group(error)
    if type(error).__name__ == "SIGTERMException":  # Lightning's, a SystemExit without a code
        return Outcome("terminated", signal="SIGTERM")
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return OK
    if isinstance(error, SystemExit) and _answers_ctrl_c(error):
        return CANCELLED
    trios_cancelled = getattr(sys.modules.get("trio"), "Cancelled", ())
    if isinstance(error, (KeyboardInterrupt, asyncio.CancelledError, trios_cancelled)):
        return CANCELLED
    return Outcome("failed", error)


def first_failure(error: BaseException) -> BaseException:
    """The exception to name for a failure, which may be a group with cancellations in it.

    An exit that answers an error, as a launcher's does, stands for that error.
    """
    if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
        error = error.__context__
    while isinstance(error, BaseExceptionGroup):
        error = next(member for member in error.exceptions if outcome_of(member).error is not None)
    return error


def note_process_end(outcome: Outcome) -> None:
    """Note an end that no exception tells of, such as a signal."""
    _of_process.append(outcome)


def is_sudden() -> bool:
    """Whether the process is ending without Python's exit, so that the main thread has stopped."""
    return bool(_of_process)


def of_process() -> Outcome:
    """How the process is ending, for the hooks that run at exit."""
    if _of_process:
        return _of_process[0]
    return outcome_of(getattr(sys, "last_value", None))


def _answers_ctrl_c(exit: SystemExit) -> bool:
    """Lightning exits 1 on Ctrl-C, and click does so by way of its `Abort`."""
    handled = exit.__context__
    cause = None if handled is None else handled.__cause__
    return isinstance(handled, KeyboardInterrupt) or isinstance(cause, KeyboardInterrupt)


def _of_group(group: BaseExceptionGroup[BaseException]) -> Outcome:
    outcomes = [outcome_of(member) for member in group.exceptions]
    if any(outcome.status == "failed" for outcome in outcomes):
        return Outcome("failed", group)
    return next((outcome for outcome in outcomes if not outcome.is_ok), OK)


after_fork(Layer.RUNTIME, _of_process.clear)
