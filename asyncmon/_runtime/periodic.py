"""Work that comes round again and again."""

from collections.abc import Callable

from asyncmon._runtime import clock, scheduler


class Periodic:
    """Calls `work` on the scheduler's thread, where it must be quick or post a job.

    Before each call, `next_in()` gives the seconds until the one after, or None to end. Those are
    real seconds, or with `follows_clock` the library's, which a test may move by hand.

    It ends in a forked child and, if it follows the clock, when that is switched.
    """

    def __init__(
        self,
        work: Callable[[], object],
        next_in: Callable[[], float | None],
        *,
        follows_clock: bool = False,
    ) -> None:
        self._work = work
        self._next_in = next_in
        self._follows_clock = follows_clock
        self._alarm: scheduler.Alarm | None = None
        self._next_due_ns = 0
        self.due_ns = 0
        """When the latest call was due, by the library's clock. The thread may have been late."""

    def start(self) -> None:
        """It does nothing if a call is coming already."""
        if self._alarm is None or not self._alarm.is_set():
            self.restart()

    def restart(self) -> None:
        """Count the time to the next call from now."""
        self.stop()
        seconds = self._next_in()
        if seconds is None:
            return
        self._next_due_ns = clock.now_ns() + round(seconds * 1e9)
        if self._follows_clock:
            self._alarm = scheduler.call_at(self._next_due_ns, self._call)
        else:
            self._alarm = scheduler.call_later(seconds, self._call)

    def stop(self) -> None:
        """A call that is just beginning still runs, and goes on unless `next_in` says None."""
        if self._alarm is not None:
            self._alarm.cancel()

    def _call(self) -> None:
        self.due_ns = self._next_due_ns
        self.restart()
        self._work()
