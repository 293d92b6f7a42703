"""Threads that start together, meet at a barrier and stop together."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import anyio
from anyio import to_thread

from asyncmon._runtime.wakeup import Wakeup
from asyncmon.bench._callers.blocking import note_borrowed_thread
from asyncmon.bench._callers.concurrency import Tasks, pass_on
from asyncmon.bench._callers.workload import capture_torch_state


class Stopped(BaseException):
    """Unwinds a thread whose group has stopped."""


class ThreadGroup:
    """Worker threads with the torch state and the context of whoever runs them.

    Each one calls `on_leaving()` before it goes back to the pool, even if it never got to work.
    """

    def __init__(self, size: int, on_leaving: Callable[[], None] | None = None) -> None:
        self.stopping = threading.Event()
        self._size = size
        self._on_leaving = on_leaving
        self._torch_state = capture_torch_state()
        self._barrier = threading.Barrier(size)
        self._errors: list[BaseException] = []
        # A thread enters only while `stopping` is clear. So once it is set, `_working` only falls.
        self._lock = threading.Lock()
        self._working = 0
        self._left = Wakeup()

    async def run(
        self, work: Callable[[int], None], last: Callable[[], None] = lambda: None
    ) -> None:
        """Call `work(index)` on each thread, and then, however that ends, `last()` on thread 0.

        No thread is still working when this returns or raises.
        """
        limiter = anyio.CapacityLimiter(self._size)  # The shared one admits only 40.
        # asyncio's own cancellation abandons a thread whatever we ask, so `_join` does the waiting.
        offload = partial(to_thread.run_sync, abandon_on_cancel=True, limiter=limiter)
        jobs = [partial(offload, self._serve, index, work, last) for index in range(self._size)]
        try:
            await Tasks().run(*jobs)
        finally:
            self._stop()
            await self._join()
        if self._errors:
            pass_on(self._errors[0])

    def meet(self, index: int, alone: Callable[[], None]) -> None:
        """Wait for all threads, and stay parked while thread 0 calls `alone()`."""
        self._wait()
        if index == 0:
            alone()
        self._wait()

    def _wait(self) -> None:
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise Stopped from None

    def _serve(self, index: int, work: Callable[[int], None], last: Callable[[], None]) -> None:
        with self._lock:
            if self.stopping.is_set():
                return
            self._working += 1
        try:
            with self._stop_on_error(), _named(caller_name(index)), ExitStack() as stack:
                note_borrowed_thread()
                if self._on_leaving:
                    stack.callback(self._on_leaving)
                stack.enter_context(self._torch_state())
                with self._stop_on_error():
                    self._wait()  # Starting a thread holds up the loop, the longer if others work.
                    work(index)
                if index == 0:
                    self._left.wait(lambda: self._working == 1)
                    last()
        finally:
            with self._lock:
                self._working -= 1
            self._left.notify()

    @contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            pass
        except BaseException as error:
            self._errors.append(error)
            self._stop()

    def _stop(self) -> None:
        with self._lock:
            self.stopping.set()
        self._barrier.abort()

    async def _join(self) -> None:
        cancellation = None
        with anyio.CancelScope(shield=True):
            while self._working:
                try:
                    await self._left.until(lambda: not self._working)
                except anyio.get_cancelled_exc_class() as error:  # asyncio's ignores shields.
                    cancellation = error
        if cancellation:
            raise cancellation


def caller_name(index: int) -> str:
    return f"asyncmon caller {index}"


@contextmanager
def _named(name: str) -> Iterator[None]:
    thread = threading.current_thread()
    before = thread.name
    thread.name = name
    try:
        yield
    finally:
        thread.name = before
