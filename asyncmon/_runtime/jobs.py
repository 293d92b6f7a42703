"""Queues of background work, which share a few threads.

Invariant: a queue's jobs run one at a time, in order, on the thread that holds its `_running`
lock. A job stays at the head of its queue until it has returned. The pool has one thread, and
gains more only when a queue has waited too long, so a stuck job holds up no other queue.
"""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context

from asyncmon._runtime import clock, gate, greenlets, native, scheduler
from asyncmon._runtime.atomic import AtomicCount, OrderedWeakSet
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.threads import is_exiting, start_thread
from asyncmon._runtime.wakeup import Wakeup

Job = Callable[[], object]

_PATIENCE = 0.05  # seconds that a queue waits for a thread before another is started
_LINGER = 2.0  # seconds that an idle thread stays


class JobQueue:
    """Jobs that run in order on a background thread. `capacity` is in the jobs' sizes."""

    def __init__(self, capacity: int = 65_536) -> None:
        self._capacity = capacity
        self.reset()
        _queues.add(self)

    def reset(self) -> None:
        """Forget the parent's jobs, in a forked child."""
        self._jobs: deque[tuple[Job, int]] = deque()  # each with its size
        self._posted = AtomicCount()  # the size of all jobs so far
        self._done = AtomicCount()  # and of those that have returned
        self._running = native.Lock()
        self._thread_id: int | None = None
        self._progress = Wakeup()

    def post(self, job: Job, size: int = 1) -> bool:
        """Queue a job, and never wait. False if the queue is full, and the job was not taken."""
        if "gevent.monkey" in sys.modules:
            greenlets.notice_host()
        if len(self._jobs) > 1 and self.backlog() >= self._capacity:
            return False
        # One turn, which counts and appends in one go: see `backlog.py` on Ctrl-C.
        for _ in itertools.islice(self._posted, size - 1, size):
            self._jobs.append((job, size))
        self._wake()
        return True

    def backlog(self) -> int:
        """The size of the jobs that have not returned."""
        done = self._done.value
        return self._posted.value - done

    def is_behind(self) -> bool:
        return bool(self._jobs)

    def wait(self, timeout: float | None) -> bool:
        """Wait for the jobs posted so far. False if they are not done, as from one of them."""
        if self._is_mine():
            timeout = 0
        return self._progress.wait(self._caught_up(), timeout)

    async def until_done(self, timeout: float | None) -> bool:
        """`wait` for a task."""
        if self._is_mine():
            timeout = 0
        return await self._progress.until(self._caught_up(), timeout)

    def run(self) -> None:
        """Run its jobs on this thread, unless another thread does."""
        # Read once: a job may fork, and the child's `reset` replaces both.
        jobs = self._jobs
        running = self._running
        while jobs and running.acquire(blocking=False):
            self._thread_id = native.get_ident()
            while jobs:
                job, size = jobs[0]
                try:
                    gate.call_through(functools.partial(Context().run, job))
                except Exception:
                    sys.excepthook(*sys.exc_info())  # a fault of ours; jobs catch the host's
                except BaseException:  # a handler's, which has been counted as a failure
                    pass
                jobs.popleft()
                self._done.add(size)
                self._progress.notify()
            self._thread_id = None
            running.release()

    def _is_mine(self) -> bool:
        return self._thread_id == greenlets.thread_id()

    def _caught_up(self) -> Callable[[], bool]:
        """A test of whether the jobs posted so far have returned."""
        if not self._jobs:
            return lambda: True
        self._wake()  # Ctrl-C may have kept `post` from it
        posted = self._posted.value
        return lambda: self._done.value >= posted

    def _wake(self) -> None:
        if not self._running.locked():
            _pool.submit(self)


class _Pool:
    def __init__(self) -> None:
        self._ready: dict[JobQueue, int] = {}  # with the time since which each has waited
        self._threads: set[object] = set()  # a token for each
        self._changed = Wakeup()  # idle threads wait here
        self._check_at = 0  # when `_check` is due, if it is

    def submit(self, queue: JobQueue) -> None:
        self._ready.setdefault(queue, clock.real_ns())
        if self._changed.waiters:
            self._changed.notify()
        elif not self._threads:
            self._add_thread()
        else:
            self._check_soon()

    def _add_thread(self) -> None:
        self._check_soon()  # in case Ctrl-C lands, or the process is out of threads
        token = object()
        self._threads.add(token)
        error = start_thread("asyncmon-jobs", functools.partial(self._serve, token))
        if error is not None:
            self._threads.discard(token)
            if is_exiting():  # there is no later chance
                self._run_ready()

    def _check_soon(self) -> None:
        if (now := clock.real_ns()) >= self._check_at:
            scheduler.call_later(_PATIENCE, self._check)
            self._check_at = now + round(_PATIENCE * 1e9)

    def _check(self) -> None:
        """Add a thread for each queue that has waited too long."""
        self._check_at = 0
        ready_times = list(self._ready.values())
        if not ready_times:
            return
        now = clock.real_ns()
        overdue = sum(now - since >= _PATIENCE * 1e9 for since in ready_times)
        allowed = max(len(self._threads), 1)  # at most it doubles
        for _ in range(min(overdue, allowed)):
            self._add_thread()
        self._check_soon()

    def _serve(self, token: object) -> None:
        while self._changed.wait(self._ready.__len__, _LINGER):
            self._run_ready()
        self._threads.discard(token)
        if self._ready:  # it came while this thread still counted
            self._check_soon()

    def _run_ready(self) -> None:
        for queue in list(self._ready):
            if self._ready.pop(queue, None) is not None:
                if self._ready:
                    self._check_soon()
                queue.run()


def _reset_in_child() -> None:
    global _pool
    _pool = _Pool()
    for queue in _queues:
        queue.reset()


_queues: OrderedWeakSet[JobQueue] = OrderedWeakSet()
_pool = _Pool()
after_fork(Layer.RUNTIME, _reset_in_child)
