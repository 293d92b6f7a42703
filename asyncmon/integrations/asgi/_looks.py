"""The thread that looks at the requests that take a while. It lasts for as long as there are any.

It needs no signal, and a request that ends within half a gap is never looked at.
"""

import time
from collections import deque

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
_LINGER_NS = 2 * 10**9
_LATE_NS = 50_000_000  # the GIL was kept from us, so the loop may have been held unnoticed


class _Looks:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._requests = Followed()
        self._has_thread = native.Lock()
        self._gap_ns = 0  # the shortest that a request wants
        self._added_ns = 0
        self._pinged: set[Loop] = set()  # those that have not turned since
        self._traces = Traces()

    def add(self, request: Request, gap_ns: int) -> None:
        self._added_ns = clock.now_ns()
        self._requests.add(request, self._added_ns)
        if not 0 < self._gap_ns <= gap_ns:
            self._gap_ns = gap_ns
        if not self._has_thread.locked():
            self._start()

    def remove(self, request: Request) -> None:
        self._requests.remove(request)

    def _start(self) -> None:
        can_start = stacks.can_look_often() and self._has_thread.acquire(blocking=False)
        if can_start and start_thread("asyncmon-requests", self._serve) is not None:
            self._has_thread.release()

    def _serve(self) -> None:
        costs_ns = deque([0], maxlen=2)
        idle_ns = 0
        while idle_ns < _LINGER_NS:
            added_ns = self._added_ns
            # The least, as a look may read source files, or have a collection fall into it.
            pause_ns = max(self._gap_ns, _REST * min(costs_ns))
            began_ns = time.thread_time_ns()
            self._look_after(pause_ns)
            costs_ns.append(time.thread_time_ns() - began_ns)
            is_idle = not self._requests and self._added_ns == added_ns
            idle_ns = idle_ns + pause_ns if is_idle else 0
        self._pinged.clear()
        self._has_thread.release()
        if self._requests:  # one has come just now, and has found the lock taken
            self._start()

    def _look_after(self, pause_ns: int) -> None:
        due_ns = clock.real_ns() + pause_ns
        native.sleep(pause_ns / 1e9)
        try:
            self._look(is_late=clock.real_ns() - due_ns > _LATE_NS)
        except Exception as error:  # it reads other threads' state while they change it
            warn_once(_Looks, f"a look at slow requests was missed: {error!r}")

    def _look(self, is_late: bool) -> None:
        now = clock.now_ns()
        due = self._requests.due(now, self._gap_ns)
        loops = {request.loop for request, _ in due if request.loop is not None}
        look = Look(self._traces, held=loops if is_late else self._pinged.copy())
        for request, trail in due:
            if request.has_ended or request.loop is None or request.task is None:
                self._requests.remove(request)
            elif request.is_excluded():  # it would be in flight, and then a stall
                request.loop.call_soon(request.drop)
            elif sighting := look.at(request, request.loop):
                trail.add(sighting, now)
        if not self._requests:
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
