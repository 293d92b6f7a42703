"""Callers that are tasks: a fixed number, or as many as the arrivals need."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import anyio
from anyio.lowlevel import checkpoint

from asyncmon._runtime import clock
from asyncmon.bench._callers.abandonable import AbandonableTask
from asyncmon.bench._callers.alarms import Alarms
from asyncmon.bench._callers.caller import NEVER, Caller, Watch
from asyncmon.bench._callers.concurrency import Tasks
from asyncmon.bench._callers.records import Recorder
from asyncmon.bench._callers.replies import Reply, StreamDropped
from asyncmon.bench._callers.schedule import PlannedCall
from asyncmon.bench._callers.trace import call_marker
from asyncmon.bench._callers.workload import Workload
from asyncmon.bench._config import MOST_CALLERS, BenchmarkConfig, offered_rate

_YIELD_EVERY_NS = 1_000_000
_WAKING_NS = 300_000  # About the longest that an alarm takes to reach an idle loop.
_MOST_NEW_CALLERS = 16  # Starting more at once would hold up the calls in flight.


class TaskCallers:
    """Runs all the task callers of a run.

    `recording(index)` gives a caller its recorder. `start()` begins the measured phase.
    """

    def __init__(
        self,
        workload: Workload,
        config: BenchmarkConfig,
        calls: Iterable[PlannedCall],
        recording: Callable[[int], AbstractContextManager[Recorder]],
        start: Callable[[], Awaitable[int]],
    ) -> None:
        self._config = config
        self._calls = calls
        self._recording = recording
        self._start = start
        self._alarms = Alarms()
        self._tasks = Tasks()
        self._new_caller = partial(
            _TaskCaller, workload, config, threading.Event(), self._alarms, self._note_busy
        )
        self._count = config.num_calling_threads or 1
        self._cold = self._count  # how many are still warming up
        self._started = anyio.Event()
        self._start_ns = 0
        self._busy: set[Caller] = set()

    async def run(self) -> None:
        jobs = [partial(self._work, index) for index in range(self._count)]
        with self._alarms:
            await self._tasks.run(*jobs)

    async def _work(self, index: int) -> None:
        caller = self._new_caller(index)
        with self._recording(index) as recorder:
            await caller.warm_up()
            self._cold -= 1
            if not self._cold:
                self._start_ns = await self._start()
                self._started.set()
            await self._started.wait()
            await caller.measure(self._calls, self._start_ns, recorder)

    async def _work_later(self, index: int, elder: Caller) -> None:
        """Join a run that is under way, with no warm-up."""
        caller = self._new_caller(index)
        caller.wait_for_device = elder.wait_for_device
        with self._recording(index) as recorder:
            recorder.free_ns = clock.real_ns()
            await caller.measure(self._calls, self._start_ns, recorder)

    def _note_busy(self, caller: Caller, busy: bool) -> None:
        """Without a fixed number of callers, keep one free for the next arrival."""
        if self._config.num_calling_threads or not self._start_ns:
            return
        if not busy:
            self._busy.discard(caller)
            return
        self._busy.add(caller)
        if len(self._busy) == self._count:
            more = min(self._count, _MOST_NEW_CALLERS, MOST_CALLERS - self._count)
            for _ in range(more):
                self._tasks.add(partial(self._work_later, self._count, caller))
                self._count += 1


class _TaskCaller(Caller):
    def __init__(
        self,
        workload: Workload,
        config: BenchmarkConfig,
        stop: threading.Event,
        alarms: Alarms,
        note_busy: Callable[[Caller, bool], None],
        index: int,
    ) -> None:
        super().__init__(index, workload, config, stop)
        self._alarms = alarms
        self._note_busy = note_busy
        self._marker: Callable[[], AbstractContextManager[object]] = nullcontext
        # It wakes early and keeps the loop turning, but for at most a tenth of the time.
        tenth_of_gap_ns = 0.1e9 / (offered_rate(config) or 1)
        self._early_ns = round(min(_WAKING_NS, tenth_of_gap_ns))

    async def warm_up(self) -> None:
        await self._run(self._warm_up_calls, NEVER, Recorder.discarding())
        self._find_device()

    async def measure(
        self, calls: Iterable[PlannedCall], start_ns: int, recorder: Recorder
    ) -> None:
        self._marker = call_marker(self._config)
        planned, deadline = self._plan(calls, start_ns, recorder)
        await self._run(planned, deadline, recorder)

    async def _run(self, calls: Iterator[PlannedCall], deadline: int, recorder: Recorder) -> None:
        loop = partial(self._loop, calls, deadline, recorder)
        if self._config.timeout is None:
            await loop(None)
            return
        while True:
            watch = Watch()
            runner = AbandonableTask(partial(loop, watch))
            try:
                while not (runner.done.is_set() or self._abandon_if_overdue(watch, recorder)):
                    with anyio.CancelScope() as scope:
                        self._alarms.call_at(self._overdue_at(watch), scope.cancel)
                        await runner.done.wait()
            finally:
                if not runner.done.is_set():
                    watch.abandoned = True
                    runner.abandon()
            if not watch.abandoned:
                runner.result()
                return

    async def _loop(
        self, calls: Iterator[PlannedCall], deadline: int, recorder: Recorder, watch: Watch | None
    ) -> None:
        """Make the calls, and time them. What this loop costs is part of every figure."""
        now = clock.real_ns
        model = self._workload.call
        wait_for_device = self.wait_for_device
        yield_at = 0

        def unwanted() -> bool:
            return watch is not None and watch.abandoned

        for (args, kwargs), due in calls:
            if recorder.free_ns >= deadline:
                return
            self._note_busy(self, False)
            if recorder.free_ns >= yield_at:  # A model that never suspends must not hold the loop.
                await checkpoint()
                yield_at = now() + _YIELD_EVERY_NS
            if due > now():
                await self._sleep_until(due)
            self._note_busy(self, True)
            with self._marker():
                begin = now()
                if watch:
                    watch.due_by_begin[begin] = due
                try:
                    reply = await self._reader.aread(model(*args, **kwargs), unwanted)
                    if wait_for_device:
                        wait_for_device()
                        reply.end_ns = now()
                except StreamDropped:
                    return
                except Exception as error:
                    reply = Reply.of_error(error)
            if watch:
                if watch.abandoned:
                    return
                del watch.due_by_begin[begin]
                reply = self._apply_timeout(begin, reply)
            if self._workload.check:
                await self._reader.acheck(reply)
            self._record(due, begin, reply, recorder)
            reply.result = None

    async def _sleep_until(self, due: int) -> None:
        if due - self._early_ns > clock.real_ns():
            woken = anyio.Event()
            self._alarms.call_at(due - self._early_ns, woken.set)
            await woken.wait()
        while due > clock.real_ns():
            await checkpoint()
