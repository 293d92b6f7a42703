"""The thread that looks at the requests that take a while. It lasts for as long as there are any.

It needs no signal, and a request that ends within half a gap is never looked at. One that it has
begun to follow, it follows to its end.
"""

import heapq
import itertools
import time
from collections import deque

from asyncmon._probes import stacks
from asyncmon._probes.sampling.traces import Traces
from asyncmon._runtime import clock, native
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import Loop
from asyncmon._runtime.threads import start_thread
from asyncmon._runtime.warn import warn_once
from asyncmon.integrations.asgi._request import Request
from asyncmon.integrations.asgi._trail import Trail
from asyncmon.integrations.asgi._whereabouts import Look

_MOST_AT_ONCE = 32  # requests
_REST = 150  # times as long as a look takes
_LINGER_NS = 2 * 10**9
_LATE_NS = 50_000_000  # the GIL was kept from us, so the loop may have been held unnoticed


class _Looks:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._unseen: dict[Request, int] = {}  # with their starts, the oldest first
        self._followed: dict[Request, Trail] = {}
        self._has_thread = native.Lock()
        self._gap_ns = 0  # the shortest that a request wants
        self._added_ns = 0
        self._looked_ns = 0
        self._pinged: set[Loop] = set()  # those that have not turned since
        self._traces = Traces()

    def add(self, request: Request, gap_ns: int) -> None:
        self._added_ns = clock.now_ns()
        self._unseen[request] = self._added_ns
        if not 0 < self._gap_ns <= gap_ns:
            self._gap_ns = gap_ns
        if not self._has_thread.locked():
            self._start()

    def remove(self, request: Request) -> None:
        if self._unseen.pop(request, None) is None:
            self._followed.pop(request, None)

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
            is_idle = not (self._unseen or self._followed) and self._added_ns == added_ns
            idle_ns = idle_ns + pause_ns if is_idle else 0
        self._pinged.clear()
        self._has_thread.release()
        if self._unseen:  # one has come just now, and has found the lock taken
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
        due = self._due(now)
        due += self._take_up(_MOST_AT_ONCE - len(due), now)
        self._looked_ns = now
        loops = {request.loop for request, _ in due if request.loop is not None}
        look = Look(self._traces, held=loops if is_late else self._pinged.copy())
        for request, trail in due:
            if request.has_ended or request.loop is None or request.task is None:
                self._followed.pop(request, None)
            elif request.is_excluded():  # it would be in flight, and then a stall
                request.loop.call_soon(request.drop_if_excluded)
            elif sighting := look.at(request, request.loop):
                trail.add(sighting, now)
        if not self._followed:
            self._pinged.clear()
        for loop in loops - self._pinged:
            self._ping(loop)
        self._traces.forget_if_many()

    def _due(self, now: int) -> list[tuple[Request, Trail]]:
        due = [pair for pair in self._followed.copy().items() if pair[1].due_ns <= now]
        return heapq.nsmallest(_MOST_AT_ONCE, due, key=lambda pair: pair[1].due_ns)

    def _take_up(self, room: int, now: int) -> list[tuple[Request, Trail]]:
        """The oldest, which may be outliers. In a crowd, also some that can be seen all along."""
        young_ns = self._gap_ns // 2
        looked_ns = min(self._looked_ns, now)  # a test may have put another clock in
        unseen = self._unseen.copy().items()
        chosen = [pair for pair in itertools.islice(unseen, room) if now - pair[1] >= young_ns]
        if len(chosen) == room < len(unseen):
            chosen[room // 2 :] = itertools.islice(reversed(unseen), room - room // 2)
        taken = []
        for request, start_ns in chosen:
            if self._unseen.pop(request, None) is not None:
                since_ns = max(start_ns, looked_ns - young_ns)  # it may have been passed over
                request.trail = Trail(start_ns, since_ns, self._gap_ns)
                self._followed[request] = request.trail
                taken.append((request, request.trail))
        return taken

    def _ping(self, loop: Loop) -> None:
        """It takes two turns, so that all that was waiting for the first has been woken."""
        self._pinged.add(loop)
        loop.call_soon(lambda: loop.call_soon(lambda: self._pinged.discard(loop)))


looks = _Looks()
after_fork(Layer.FEATURES, looks.reset)
