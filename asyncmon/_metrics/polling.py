"""Calling the functions of polled gauges, off the recording threads.

Invariant: each function has a job queue of its own with at most two calls in it, so one that hangs
holds up no other, and takes one thread at most.
"""

from collections.abc import Callable, Iterable
from typing import SupportsFloat

from asyncmon._events.delivery.accounting import Losses
from asyncmon._events.names import FAILED_EVENT
from asyncmon._metrics.series.gauge_cell import GaugeCell
from asyncmon._runtime import clock, greenlets, scheduler
from asyncmon._runtime.atomic import OrderedWeakSet
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.periodic import Periodic
from asyncmon._runtime.warn import warn

INTERVAL = 0.1
PATIENCE = 1.0  # seconds, after which a call counts as hanging


class Poll:
    """Sets a gauge to what a function returns. While that fails or hangs, it has no value."""

    def __init__(self, cell: GaugeCell, read: Callable[[], SupportsFloat], losses: Losses) -> None:
        self._cell = cell
        self._read = read
        self._losses = losses
        self._jobs = JobQueue()
        self._began_ns: int | None = None  # of the call that is running
        self._is_failing = False
        self._has_warned = False
        self.is_active = True
        _polls.add(self)
        self.request()
        _polling.start()

    def request(self, is_urgent: bool = False) -> None:
        """Queue a call. An urgent one may wait behind another, which may read an older value."""
        calls = self._jobs.backlog()
        if calls < 1 or (calls < 2 and is_urgent and not self._is_hanging()):
            self._jobs.post(self._call)
        elif self._is_hanging() and not self._is_failing:
            self._fail(f"has not returned for {PATIENCE:g} s", None)

    def wait(self, deadline: Deadline) -> None:
        if not self._is_hanging() and not self._jobs.wait(deadline.left):
            self.request()  # which reports it, if it hangs by now

    def _is_hanging(self) -> bool:
        began = self._began_ns
        return began is not None and clock.real_ns() - began >= PATIENCE * 0.9e9

    def _call(self) -> None:
        if not self.is_active:
            return
        self._began_ns = clock.real_ns()
        try:
            value = greenlets.call_host(self._read)
            if self.is_active:
                self._cell.set(value)
            self._is_failing = False
        except BaseException as error:
            self._fail("failed", error)
        finally:
            self._began_ns = None

    def _fail(self, how: str, error: BaseException | None) -> None:
        owner = f"gauge {self._cell.info.name!r}"
        if not self._is_failing:
            self._is_failing = True
            self._cell.clear()
            self._losses.add(FAILED_EVENT, owner, 1)
        if not self._has_warned:
            self._has_warned = True
            warn(f"the function of {owner} {how}, so it has no value until a call succeeds", error)


def poll_now(polls: Iterable[Poll] | None = None) -> None:
    """Call these functions, or all, and give them a moment to return."""
    if polls is None:
        polls = _polls
    active = [poll for poll in polls if poll.is_active]
    deadline = Deadline(PATIENCE)
    for poll in active:
        poll.request(is_urgent=True)
    for poll in active:
        poll.wait(deadline)


def _next_poll_in() -> float | None:
    return INTERVAL if any(poll.is_active for poll in _polls) else None


def _poll_all() -> None:
    if scheduler.keeps_time():  # a manual clock polls whenever it is advanced
        for poll in _polls:
            if poll.is_active:
                poll.request()


def _reset_in_child() -> None:
    """Stop polling, since what the functions look at is the parent's."""
    for poll in _polls:
        poll.is_active = False


_polls: OrderedWeakSet[Poll] = OrderedWeakSet()
_polling = Periodic(_poll_all, _next_poll_in)
after_fork(Layer.METRICS, _reset_in_child)
