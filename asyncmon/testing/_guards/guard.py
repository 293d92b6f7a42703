"""The guards as a context manager, and their options."""

import anyio.lowlevel

from asyncmon._bus import Bus, resolve_bus
from asyncmon._runtime.checks import Duration, brief, check_duration
from asyncmon.testing._guards.blocking import BlockWatch
from asyncmon.testing._guards.faults import describe_faults
from asyncmon.testing._guards.leaks import LAST_TURNS, LeakWatch
from asyncmon.testing._guards.turns import join_turn
from asyncmon.testing._guards.waiting import WaitWatch


def guard(
    *, max_blocking: Duration | None = None, no_leaks: bool = False, bus: Bus | None = None
) -> "Guard":
    """Fail if the code in a `with` or `async with` block holds an event loop, or leaks.

    `max_blocking` is the longest that one callback or one step of a task may take, on any thread,
    in seconds or as a timedelta. `no_leaks` forbids leaving behind a task, a non-daemon thread, a
    timed block of `bus`, or an exception that nobody retrieved.

    Leaving the block raises `AssertionError` for either. If the block raises, its own exception
    goes on, with a note of what was found, the timed blocks in flight and where each task waits.
    """
    limit_ns, no_leaks = check_options(max_blocking, no_leaks)
    return Guard(limit_ns, no_leaks, resolve_bus(bus))


def check_options(max_blocking: Duration | None, no_leaks: bool) -> tuple[int | None, bool]:
    """The limit in nanoseconds, and `no_leaks`."""
    if not isinstance(no_leaks, bool):
        raise TypeError(f"no_leaks must be True or False, not {brief(no_leaks)}")
    if max_blocking is None:
        return None, no_leaks
    limit_ns = check_duration(max_blocking, "max_blocking", ", or None for no limit")
    return limit_ns, no_leaks


class Guard:
    """What `guard()` returns."""

    def __init__(self, limit_ns: int | None, no_leaks: bool, bus: Bus) -> None:
        self._limit_ns = limit_ns
        self._no_leaks = no_leaks
        self._bus = bus
        self._is_entered = False

    def __enter__(self) -> None:
        if self._is_entered:
            raise RuntimeError("this guard is in use already; call guard() for another")
        self._is_entered = True
        self._waits = WaitWatch(self._bus)
        self._leaks = LeakWatch(self._bus) if self._no_leaks else None
        self._blocks: BlockWatch | None = None
        if self._limit_ns is not None:
            self._blocks = BlockWatch(self._limit_ns)
            join_turn(self._blocks)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        self._is_entered = False
        faults = []
        waiting = ""
        if self._blocks is not None:
            faults += self._blocks.stop()
        try:
            if isinstance(error, Exception):
                waiting = self._waits.describe()
        finally:
            if self._leaks is not None:
                faults += self._leaks.stop()
            self._waits.stop()
        if error is not None:
            for note in filter(None, [describe_faults(faults), waiting]):
                error.add_note(note)
        elif faults:
            raise AssertionError(describe_faults(faults))

    async def __aenter__(self) -> None:
        await anyio.lowlevel.cancel_shielded_checkpoint()  # anyio imports its backend here
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        try:
            if error is None and self._leaks and self._leaks.has_running_tasks():
                for _ in range(LAST_TURNS):
                    await anyio.lowlevel.cancel_shielded_checkpoint()
        finally:
            self.__exit__(kind, error, traceback)
