"""The thread that looks at the requests that take a while. It lasts for as long as there are any.

It needs no signal, and a request that ends within half a gap is never looked at.
"""

import time

from asyncmon._probes import stacks
from asyncmon._probes.sampling.traces import Traces
from asyncmon._runtime import clock, native
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import Loop
from asyncmon._runtime.threads import start_thread
from asyncmon._runtime.warn import warn_once
from asyncmon.integrations.asgi._followed import Followed
from asyncmon.integrations.asgi._request import Request
from asyncmon.integrations.asgi._whereabouts import Look

_REST = 150  # times as long as a look takes
_MOST_SAVED_NS = 10 * 10**9  # of rest, which lets a rare slow request be seen closely
_LINGER_NS = 2 * 10**9
_LATE_NS = 50_000_000  # the GIL was kept from us, so the loop may have been held unnoticed


class _Looks:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.requests = Followed()
        self._has_thread = native.Lock()
        self._gap_ns = 0  # the shortest that a request wants
        self._added_ns = 0
        self._cost_ns = 0  # of the last look
        self._rested_ns = -_MOST_SAVED_NS  # when the rest that the looks have earned is over
        self._pinged: set[Loop] = set()  # those that have not turned since
        self._traces = Traces()

    def add(self, request: Request, gap_ns: int) -> None:
        self._added_ns = clock.now_ns()
        self.requests.add(request, self._added_ns)
        if not 0 < self._gap_ns <= gap_ns:
            self._gap_ns = gap_ns
        if not self._has_thread.locked():
            self._start()

    def _start(self) -> None:
        can_start = stacks.can_look_often() and self._has_thread.acquire(blocking=False)
        if can_start and start_thread("asyncmon-requests", self._serve) is not None:
            self._has_thread.release()

    def _serve(self) -> None:
        pause_ns = self._gap_ns
        idle_ns = 0
        while idle_ns < _LINGER_NS:
            added_ns = self._added_ns
            began_ns = time.thread_time_ns()
            self._look_after(pause_ns)
            pause_ns = self._pause_after(time.thread_time_ns() - began_ns)
            is_idle = not self.requests and self._added_ns == added_ns
            idle_ns = idle_ns + pause_ns if is_idle else 0
        self._pinged.clear()
        self._has_thread.release()
        if self.requests:  # one has come just now, and has found the lock taken
            self._start()

    def _pause_after(self, cost_ns: int) -> int:
        """While it follows none, it rests for longer than it must, and so saves up."""
        # The lesser, as a look may read source files, or have a collection fall into it.
        rest_ns = _REST * min(cost_ns, self._cost_ns)
        self._cost_ns = cost_ns
        now = clock.real_ns()
        self._rested_ns = max(self._rested_ns, now - _MOST_SAVED_NS) + rest_ns
        spent = 1 + (self._rested_ns - now) / _MOST_SAVED_NS  # so it slows down by degrees
        share = spent**2 if self.requests.follows_any() else 2
        return max(self._gap_ns, round(rest_ns * share))

    def _look_after(self, pause_ns: int) -> None:
        due_ns = clock.real_ns() + pause_ns
        native.sleep(pause_ns / 1e9)
        try:
            self._look(late_ns=clock.real_ns() - due_ns)
        except Exception as error:  # it reads other threads' state while they change it
            warn_once(_Looks, f"a look at slow requests was missed: {error!r}")

    def _look(self, late_ns: int) -> None:
        now = clock.now_ns()
        due = self.requests.due(now, self._gap_ns)
        loops = {request.loop for request, _ in due if request.loop is not None}
        look = Look(self._traces, held=loops if late_ns > _LATE_NS else self._pinged.copy())
        for request, trail in due:
            if request.has_ended or request.loop is None or request.task is None:
                self.requests.remove(request)
            elif request.is_excluded():  # it would be in flight, and then a stall
                request.loop.call_soon(request.drop)
            elif sighting := look.at(request, request.loop):
                trail.add(sighting, now, late_ns)
        if not self.requests:
            self._pinged.clear()
        for loop in loops - self._pinged:
            self._ping(loop)
        self._traces.forget_if_many()

    def _ping(self, loop: Loop) -> None:
        """It takes two turns, so that all that was waiting for the first has been woken."""
        self._pinged.add(loop)
        loop.call_soon(lambda: loop.call_soon(lambda: self._pinged.discard(loop)))


looks = _Looks()
after_fork(Layer.FEATURES, looks.reset)
