"""The timed loop of a thread or a process, and what it shares with that of a task.

With a timeout, a runner (a thread or a task that can be abandoned) runs the loop while the caller
watches. The runner enters each call in a dict, and whichever of the two removes it from there
records it, so it is recorded once.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from functools import partial
from typing import Any

from asyncmon._runtime import clock
from asyncmon.bench._callers.abandonable import AbandonableThread
from asyncmon.bench._callers.records import FLUSH_SIZE, Recorder
from asyncmon.bench._callers.replies import (
    Reply,
    ReplyReader,
    StreamDropped,
    UsageError,
    is_finished,
)
from asyncmon.bench._callers.schedule import PlannedCall, warm_up_calls
from asyncmon.bench._callers.trace import call_marker
from asyncmon.bench._callers.workload import Workload
from asyncmon.bench._config import BenchmarkConfig, has_arrivals

NEVER = 2**63


class Watch:
    """The call that one runner has in flight."""

    def __init__(self) -> None:
        self.due_by_begin: dict[int, int] = {}
        self.abandoned = False


class Caller:
    """Plans a caller's calls, applies their timeout and records them. A subclass makes them."""

    def __init__(
        self, index: int, workload: Workload, config: BenchmarkConfig, stop: threading.Event
    ) -> None:
        self._workload = workload
        self._config = config
        self._stop = stop
        self._reader = ReplyReader(workload)
        timeout_ns = round((config.timeout or 0) * 1e9)
        self._timeout_ns = timeout_ns if 0 < timeout_ns < NEVER else NEVER
        self._warm_up_calls = warm_up_calls(workload.inputs, config, index)
        self.wait_for_device: Callable[[], None] | None = None

    def _find_device(self) -> None:
        # Only after the warm-up is the device known: the first call may be what starts it.
        self.wait_for_device = self._workload.device_wait()
        if self.wait_for_device:
            self.wait_for_device()

    def _plan(
        self, calls: Iterable[PlannedCall], start_ns: int, recorder: Recorder
    ) -> tuple[Iterator[PlannedCall], int]:
        """The calls, due on the real clock, and the time after which no more of them begin."""
        config = self._config
        deadline = NEVER
        if config.duration is not None:
            deadline = start_ns + round(config.duration * 1e9)
        if not has_arrivals(config):
            return iter(calls), deadline

        def arrivals() -> Iterator[PlannedCall]:
            """Those before the deadline, however late they are served, unless it is hopeless."""
            for arguments, offset in calls:
                due = start_ns + offset
                if due >= deadline or self._stop.is_set():
                    return
                if recorder.free_ns - due > config.max_queue_time * 1e9:
                    recorder.gave_up = True
                    self._stop.set()  # Or the others would go on, one caller short.
                    return
                yield arguments, due

        return arrivals(), NEVER

    def _record(self, due: int, begin: int, reply: Reply, recorder: Recorder) -> None:
        error = reply.error
        if error is not None:
            is_counted = self._config.on_error == "count" and not isinstance(error, UsageError)
            if not is_counted:
                raise error
        recorder.add(due, begin, reply)

    def _apply_timeout(self, begin: int, reply: Reply) -> Reply:
        """Fail a call that ended late. If it held the GIL or the loop, its watcher never ran."""
        if reply.end_ns - begin <= self._timeout_ns or isinstance(reply.error, UsageError):
            return reply
        return self._timed_out()

    def _timed_out(self) -> Reply:
        return Reply.of_error(TimeoutError(f"the call took over {self._config.timeout:g} s"))

    def _overdue_at(self, watch: Watch) -> int:
        begin = min(watch.due_by_begin.copy(), default=clock.real_ns())
        return begin + self._timeout_ns

    def _abandon_if_overdue(self, watch: Watch, recorder: Recorder) -> bool:
        for begin in watch.due_by_begin.copy():
            if clock.real_ns() - begin < self._timeout_ns:
                continue
            due = watch.due_by_begin.pop(begin, None)
            if due is not None:  # Otherwise it has just ended, and the runner records it.
                watch.abandoned = True
                self._record(due, begin, self._timed_out(), recorder)
        return watch.abandoned


class SyncCaller(Caller):
    """Calls the model from a thread, one call after another. Close it after use."""

    _runner: AbandonableThread | None = None

    def warm_up(self) -> None:
        self._run(self._workload.call, self._warm_up_calls, NEVER, Recorder.discarding())
        self._find_device()

    def measure(self, calls: Iterable[PlannedCall], start_ns: int, recorder: Recorder) -> None:
        model = self._workload.call
        wait_for_device = self.wait_for_device
        marker = call_marker(self._config)

        def instrumented(*args: Any, **kwargs: Any) -> Reply:
            with marker():
                output = model(*args, **kwargs)
                reply = self._reader.read(output, clock.real_ns(), self._stop.is_set)
                if wait_for_device:
                    wait_for_device()
                    reply.end_ns = clock.real_ns()
            return reply

        is_plain = not (wait_for_device or self._config.profiler_output_path)
        self._sleep_until(start_ns)
        planned, deadline = self._plan(calls, start_ns, recorder)
        self._run(model if is_plain else instrumented, planned, deadline, recorder)

    def close(self) -> None:
        if self._runner:
            self._runner.close()

    def _run(
        self,
        model: Callable[..., object],
        calls: Iterator[PlannedCall],
        deadline: int,
        recorder: Recorder,
    ) -> None:
        loop = partial(self._loop, model, calls, deadline, recorder)
        if self._config.timeout is None:
            loop(None)
            return
        while True:
            runner = self._runner or AbandonableThread()
            self._runner = None  # `close` must not wait for one that is stuck.
            watch = Watch()
            done = runner.submit(partial(loop, watch))
            try:
                while not (done.done() or self._abandon_if_overdue(watch, recorder)):
                    wait([done], _seconds_until(self._overdue_at(watch)))
            finally:
                if watch.abandoned:
                    runner.abandon()
                else:
                    self._runner = runner  # Its thread-local caches are warm.
            if not watch.abandoned:
                done.result()
                return

    def _loop(
        self,
        model: Callable[..., object],
        calls: Iterator[PlannedCall],
        deadline: int,
        recorder: Recorder,
        watch: Watch | None,
    ) -> None:
        """Make the calls, and time them.

        What this loop costs is part of every figure, so it is one function. A bare call, of which
        only the two times are wanted, runs no Python function of ours and makes no `Reply`.
        """
        now = clock.real_ns
        stopped = self._stop.is_set
        spans = recorder.spans

        def stopped_or_abandoned() -> bool:
            return stopped() or (watch is not None and watch.abandoned)

        unwanted = stopped_or_abandoned if watch else stopped
        extras = (watch, recorder.on_call, self._workload.check, self._workload.tokens)
        may_be_bare = not (has_arrivals(self._config) or any(extras))
        bare_type: type | None = None  # A result of this type is known to be finished.
        end = recorder.free_ns
        for (args, kwargs), due in calls:
            if due:
                self._sleep_until(due)
            if end >= deadline or stopped():
                return
            begin = now()
            if watch:
                watch.due_by_begin[begin] = due
            try:
                output = model(*args, **kwargs)
                end = now()
                if type(output) is bare_type:
                    del output  # Or the next call would run beside it, and pay for freeing it.
                    spans += (begin, end)
                    if len(spans) >= FLUSH_SIZE:
                        recorder.flush()
                    continue
                if isinstance(output, Reply):
                    reply = output
                else:
                    bare_type = type(output) if may_be_bare and is_finished(output) else None
                    reply = self._reader.read(output, end, unwanted)
            except StreamDropped:
                return
            except Exception as error:
                reply = Reply.of_error(error)
            if watch:
                if watch.due_by_begin.pop(begin, None) is None:  # The watcher has recorded it.
                    return
                reply = self._apply_timeout(begin, reply)
            self._reader.check(reply)
            self._record(due, begin, reply, recorder)
            output = None  # Free the result before the next call.
            reply.result = None
            end = recorder.free_ns

    def _sleep_until(self, due: int) -> None:
        while left := _seconds_until(due):
            if self._stop.wait(left):
                return


def _seconds_until(time_ns: int) -> float:
    left_ns = max(time_ns - clock.real_ns(), 0)
    return min(left_ns / 1e9, threading.TIMEOUT_MAX)
