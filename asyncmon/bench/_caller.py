"""The timed loop, for a plain model and for an async one."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from asyncmon._runtime import clock
from asyncmon.bench._config import BenchmarkConfig
from asyncmon.bench._schedule import Call, warm_up_calls
from asyncmon.bench._tally import BATCH, FAILED, Recorder
from asyncmon.bench._trace import call_marker
from asyncmon.bench._workload import Workload

_NEVER = 2**63
# Event loops round their timers to milliseconds.
_LOOP_TICK_NS = 1_000_000


class _Caller:
    def __init__(
        self, index: int, workload: Workload, config: BenchmarkConfig, stop: threading.Event
    ) -> None:
        self._workload = workload
        self._config = config
        self._stop = stop
        self._warm_up_calls = warm_up_calls(workload.inputs, config, index)
        self._wait_for_device: Callable[[], None] | None = None
        self._misuse: TypeError | None = None  # Never to be counted as a failed call.

    def _settle(self) -> None:
        # Only now is the device known: the first call may be what starts it.
        self._wait_for_device = self._workload.device_wait()
        if self._wait_for_device:
            self._wait_for_device()

    def _plan(
        self, calls: Iterable[Call], start_ns: int, log: Recorder
    ) -> tuple[Iterable[Call], int]:
        """The calls, due on the real clock, and the time after which no more of them begin."""
        config = self._config
        deadline = _NEVER if config.duration is None else start_ns + round(config.duration * 1e9)
        if config.rate is None:
            return calls, deadline

        def arrivals() -> Iterator[Call]:
            """Those before the deadline, however late they are served, unless it is hopeless."""
            for arguments, offset in calls:
                if (due := start_ns + offset) >= deadline or self._stop.is_set():
                    return
                if log.free_ns - due > config.max_queue_time * 1e9:
                    log.gave_up = True
                    self._stop.set()  # Or the others would go on, one caller short.
                    return
                yield arguments, due

        return arrivals(), _NEVER

    def _failed(self, error: Exception, due: int, begin: int, log: Recorder) -> None:
        end = clock.real_ns()
        if self._config.on_error == "raise" or error is self._misuse:
            raise error
        log.first_error = log.first_error or describe(error)
        log.add(due, begin, end, FAILED)


class SyncCaller(_Caller):
    def warm_up(self) -> None:
        self._run(self._workload.call, self._warm_up_calls, _NEVER, Recorder(_discard))
        self._settle()

    def measure(self, calls: Iterable[Call], start_ns: int, log: Recorder) -> None:
        model, wait, marker = self._workload.call, self._wait_for_device, call_marker(self._config)

        def instrumented(*args: Any, **kwargs: Any) -> object:
            with marker():
                output = model(*args, **kwargs)
                if wait:
                    wait()
            return output

        plain = not (wait or self._config.profiler_output_path)
        self._sleep_until(start_ns)
        self._run(model if plain else instrumented, *self._plan(calls, start_ns, log), log)

    def _run(
        self, model: Callable[..., object], calls: Iterable[Call], deadline: int, log: Recorder
    ) -> None:
        now, stopped, rows = clock.real_ns, self._stop.is_set, log.rows
        bare = self._config.rate is None and log.on_call is None
        finished_type: type = type(None)
        end = 0
        for (args, kwargs), due in calls:
            if due:
                self._sleep_until(due)
            if end >= deadline or stopped():
                return
            begin = now()
            try:
                output = model(*args, **kwargs)
            except Exception as error:
                self._failed(error, due, begin, log)
                end = log.free_ns
                continue
            end = now()
            if type(output) is not finished_type:
                finished_type = type(_check_finished(output))
            del output  # Or the next call would run beside it, and pay for freeing it.
            if bare:  # What `log.add` would come to, at half the cost.
                rows += (begin, begin, end, 0)
                if len(rows) >= BATCH:
                    log.flush()
            else:
                log.add(due, begin, end)

    def _sleep_until(self, due: int) -> None:
        while (left := due - clock.real_ns()) > 0:
            if self._stop.wait(min(left / 1e9, threading.TIMEOUT_MAX)):
                return


class AsyncCaller(_Caller):
    async def warm_up(self) -> None:
        await self._run(self._model(), self._warm_up_calls, _NEVER, Recorder(_discard))
        self._settle()

    async def measure(self, calls: Iterable[Call], start_ns: int, log: Recorder) -> None:
        model, wait, marker = self._model(), self._wait_for_device, call_marker(self._config)

        async def instrumented(*args: Any, **kwargs: Any) -> object:
            with marker():
                output = await model(*args, **kwargs)
                if wait:
                    wait()
            return output

        plain = not (wait or self._config.profiler_output_path)
        await self._run(model if plain else instrumented, *self._plan(calls, start_ns, log), log)

    def _model(self) -> Callable[..., Awaitable[object]]:
        model = self._workload.call

        def checked(*args: Any, **kwargs: Any) -> Awaitable[object]:
            output = model(*args, **kwargs)
            if inspect.isawaitable(output):
                return output
            self._misuse = TypeError(
                f"callers='task' needs an async model, but this one returned "
                f"{type(output).__name__}: use callers='thread'"
            )
            raise self._misuse

        return model if self._workload.is_async else checked

    async def _run(
        self,
        model: Callable[..., Awaitable[object]],
        calls: Iterable[Call],
        deadline: int,
        log: Recorder,
    ) -> None:
        now = clock.real_ns
        yield_at = 0
        for (args, kwargs), due in calls:
            if log.free_ns >= deadline:
                return
            if log.free_ns >= yield_at:  # A model that never suspends must not hold the loop.
                await checkpoint()
                yield_at = now() + _LOOP_TICK_NS
            while (left := due - now()) > 0:
                await anyio.sleep(max(left - _LOOP_TICK_NS, 0) / 1e9)
            begin = now()
            try:
                await model(*args, **kwargs)
            except Exception as error:
                self._failed(error, due, begin, log)
            else:
                log.add(due, begin, now())


def describe(error: BaseException) -> str:
    try:
        text = str(error)[:1000]
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def _check_finished(output: object) -> object:
    """Refuse an output which shows that the call only prepared the work."""
    if inspect.isawaitable(output):
        if inspect.iscoroutine(output):
            output.close()
        raise TypeError(
            f"the model returned a {type(output).__name__}, which this caller cannot await: "
            "pass callers='task'"
        )
    if inspect.isgenerator(output) or inspect.isasyncgen(output):
        raise TypeError(
            "the model returned a generator, whose body has not run: "
            "benchmark a function that iterates over it"
        )
    return output


def _discard(rows: list[int]) -> None:
    pass
