"""Threads that train in lockstep, so that one of them can steer a profiler."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from asyncmon._bus import Bus, resolve_bus
from asyncmon._events.names import BENCH_ITERATION
from asyncmon._runtime import clock
from asyncmon._runtime.callables import is_async
from asyncmon._runtime.checks import check_int
from asyncmon._summary.summary import Summary
from asyncmon.bench._callers.blocking import run_blocking
from asyncmon.bench._callers.threads import ThreadGroup
from asyncmon.bench._callers.workload import require_torch, torch_loaded
from asyncmon.bench._engine.environment import environment
from asyncmon.bench._engine.events import RunEvents, name_of, registered_run

if TYPE_CHECKING:
    import torch


class ProfilerEventHandler(Protocol):
    """The two hooks of a lockstep run. Subclass it, or just define both methods."""

    def on_iteration_start(self, iteration: int) -> None:
        """Runs on thread 0 while the others are parked: start, step or stop a profiler here."""

    @abstractmethod
    def emulate_training(self, iteration: int, thread_id: int) -> None:
        """Runs on every thread, once an iteration."""


def profile(**options: Any) -> "torch.profiler.profile":
    """A `torch.profiler.profile`, with the same arguments, that records every thread.

    It raises where torch would crash or record nothing: beside another profiler, when steered
    from `emulate_training`, and with `profile_memory`.
    """
    require_torch("profile()")
    from asyncmon._torch.profiler import AllThreadsProfile

    return AllThreadsProfile(**options)


def start_threads(
    handler: ProfilerEventHandler,
    thread_count: int,
    iteration_count: int,
    attach: bool = True,
    *,
    name: str | None = None,
    bus: Bus | None = None,
) -> None:
    """Run the handler's hooks in lockstep, and block until the last iteration has ended.

    With `attach`, a profiler made by `profile()` records every thread; without, only thread 0.
    One that thread 0 leaves running is stopped there, however the run ends.
    """
    given = (handler, thread_count, iteration_count, attach)
    run_blocking(partial(astart_threads, *given, name=name, bus=bus))


async def astart_threads(
    handler: ProfilerEventHandler,
    thread_count: int,
    iteration_count: int,
    attach: bool = True,
    *,
    name: str | None = None,
    bus: Bus | None = None,
) -> None:
    """`start_threads`, leaving the event loop free. Cancelling it stops the threads."""
    for hook in ("on_iteration_start", "emulate_training"):
        method = getattr(handler, hook, None)
        if isinstance(handler, type) or not callable(method) or is_async(method):
            raise TypeError(
                f"the handler must be an object with a plain (not async) method {hook}(), "
                f"as a ProfilerEventHandler is; got {handler!r}"
            )
    threads = check_int(thread_count, "thread_count", 1)
    iterations = check_int(iteration_count, "iteration_count", 1)
    events = RunEvents(resolve_bus(bus), name_of(handler, name), {"kind": "lockstep"})
    settings = {"num_calling_threads": threads, "num_iters": iterations, "attach": bool(attach)}
    with registered_run(), events.reporting(**settings, environment=environment()):
        await _Lockstep(handler, threads, iterations, attach, events).run()


class _Lockstep:
    def __init__(
        self,
        handler: ProfilerEventHandler,
        threads: int,
        iterations: int,
        attach: bool,
        events: RunEvents,
    ) -> None:
        self._handler = handler
        self._iterations = iterations
        self._attach = attach
        self._events = events
        self._group = ThreadGroup(threads)
        # When each thread began and ended its training. Each writes its own place, and thread 0
        # reads them while all are parked.
        self._spans = [(0, 0)] * threads
        self._first_ns = 0  # when the first iteration's hook began
        self._hook_ns = 0  # when the latest one's did
        self._released_ns = 0  # when that returned, and let the threads train
        self._ended_ns = 0  # when the slowest of them was done
        self._durations = Summary()

    async def run(self) -> None:
        try:
            await self._group.run(self._work, last=_stop_profiler)
        finally:
            seconds = max(self._ended_ns - self._first_ns, 0) / 1e9
            self._events.set_figures(self._durations, seconds, num_calling_threads=len(self._spans))

    def _work(self, index: int) -> None:
        for iteration in range(self._iterations):
            self._group.meet(index, partial(self._between, iteration))
            with self._training(index):
                begin = clock.real_ns()
                self._handler.emulate_training(iteration, index)
                self._spans[index] = begin, clock.real_ns()
        self._group.meet(index, partial(self._report, self._iterations - 1))

    def _training(self, index: int) -> AbstractContextManager[None]:
        if not torch_loaded() or len(self._spans) == 1:
            return nullcontext()
        from asyncmon._torch.profiler import among_other_threads

        return among_other_threads(recorded=self._attach or index == 0)

    def _between(self, iteration: int) -> None:
        if iteration:
            self._report(iteration - 1)
        self._hook_ns = clock.real_ns()
        if not self._first_ns:
            self._first_ns = self._hook_ns
        self._handler.on_iteration_start(iteration)
        self._released_ns = clock.real_ns()

    def _report(self, iteration: int) -> None:
        times = [end - begin for begin, end in self._spans]
        self._ended_ns = max(end for _, end in self._spans)
        duration = (self._ended_ns - self._released_ns) / 1e9
        self._durations = Summary.merge((self._durations, Summary.of([duration])))
        self._events.emit(
            BENCH_ITERATION,
            iteration=iteration,
            duration=duration,
            slowest_thread=times.index(max(times)),
            slowest_time=max(times) / 1e9,
            barrier_wait=sum(self._ended_ns - end for _, end in self._spans) / 1e9,
            hook_time=(self._released_ns - self._hook_ns) / 1e9,
        )


def _stop_profiler() -> None:
    if torch_loaded():
        from asyncmon._torch.profiler import stop_own

        stop_own()
