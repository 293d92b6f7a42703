"""One bus's targets, and the loops that host its async handlers.

Invariant: `routes` is replaced whole whenever the targets change, so logging reads it with no lock.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import Context, copy_context
from typing import Any

from asyncmon._events.context import learn_secrets_of
from asyncmon._events.delivery.accounting import DeliveryCounts, Losses
from asyncmon._events.delivery.dispatch import dispatch
from asyncmon._events.delivery.routes import Routes
from asyncmon._events.delivery.target import Target
from asyncmon._events.delivery.tasks import TaskTarget
from asyncmon._events.delivery.threaded import ThreadTarget
from asyncmon._events.event import Event
from asyncmon._events.matching import Match, check_globs, compile_globs
from asyncmon._events.secrets import KeyTest, mask
from asyncmon._events.steps import StepCounter
from asyncmon._events.values import capture, with_traceback
from asyncmon._runtime import clock, native
from asyncmon._runtime.atomic import OrderedWeakSet
from asyncmon._runtime.jobs import Job, JobQueue
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import Loop, require_loop

routers: OrderedWeakSet["Router"] = OrderedWeakSet()

# A router with a handler lives until exit, even if its bus is dropped: it may have events to drain.
_in_use: set["Router"] = set()

# The fields of the library's own events that quote the program, and so may hold its secrets.
_QUOTING_FIELDS = ("config", "error", "traceback", "stack")


class Router:
    def __init__(self) -> None:
        self.routes: Routes = Routes(())
        self.steps = StepCounter()
        self.is_secret: KeyTest | None = None  # for the keys that `redact` has named
        self.redacted: list[str] = []  # their globs
        self.on_change: list[Callable[[], None]] = []  # of the targets
        self.on_new_sink: list[Callable[[Target], None]] = []
        self.on_end: list[Callable[[bool, Target | None], int]] = []  # see `close_windows`
        self.losses = Losses(self._log_loss)
        self.failed_writes_told = 0  # as far as a flush has returned False for them
        # Events on their way to the routes, in the order in which a flush must wait for them.
        self.device_reader = JobQueue()
        self.dispatcher = JobQueue()
        self._undispatched = DeliveryCounts("the dispatcher of closed windows", self.losses)
        self._targets: dict[DeliveryCounts, Target] = {}
        self._forget_loops()
        routers.add(self)

    def hears(self, name: str) -> bool:
        return bool(self.routes[name])

    def redact(self, keys: Match) -> None:
        globs = check_globs(keys, "redact")
        self.redacted = list(globs)
        self.is_secret = compile_globs(globs, re.IGNORECASE).match if globs else None

    def own_event(self, name: str, data: dict[str, Any], origin: Context | None = None) -> Event:
        """An event of this moment and step, from data that is plain already."""
        origin = copy_context() if origin is None else origin
        return self.plain_event(name, self.masked(data, origin), origin)

    def users_event(self, name: str, data: dict[str, Any]) -> Event:
        """An event of this moment and step, from data of any kind."""
        if "exc_info" in data:
            learn_secrets_of(copy_context(), self.is_secret)
            data = with_traceback(data, self.is_secret)
        return self.plain_event(name, capture(data, name, self.is_secret), None)

    def masked(self, data: dict[str, Any], origin: Context | None = None) -> dict[str, Any]:
        """The plain data of one of the library's own reports, with no secret in what it quotes."""
        quoting = {key: data[key] for key in _QUOTING_FIELDS if data.get(key)}
        if not quoting:
            return data
        learn_secrets_of(origin, self.is_secret)
        return data | mask(quoting, self.is_secret)

    def plain_event(self, name: str, data: dict[str, Any], origin: Context | None) -> Event:
        """`own_event`, from data that quotes nothing of the program's."""
        origin = copy_context() if origin is None else origin
        is_secret = self.is_secret
        if is_secret is None:
            return Event._unchecked(name, data, clock.wall_ns(), self.steps.latest, origin)
        redacted = capture(data, None, is_secret)
        event = Event._unchecked(name, redacted, clock.wall_ns(), self.steps.latest, origin)
        event._redact_context(is_secret)
        return event

    def publish(self, event: Event) -> None:
        """Dispatch an event just as it is."""
        if route := self.routes[event._topic()]:
            dispatch(route, event)

    def post(self, queue: JobQueue, job: Job, events: int = 1) -> None:
        """Queue a job that publishes this many events, or count them as dropped."""
        if not queue.post(job, events):
            self._undispatched.accepted.add(events)
            self._undispatched.drop(events, "an inline handler or a device is stuck")

    def close_windows(self, in_background: bool = False, heard_by: Target | None = None) -> int:
        """Have the metrics layer log the open windows, and return how many there are."""
        return sum(listener(in_background, heard_by) for listener in self.on_end)

    def add(self, target: Target) -> None:
        self._targets[target.counts] = target  # one that takes over these counts keeps its place
        self._refresh()

    def remove(self, target: Target) -> None:
        self._targets.pop(target.counts, None)
        self._refresh()

    def release_threads(self) -> None:
        for target in self.routes.targets:
            if isinstance(target, ThreadTarget):
                target.release_thread()

    def async_targets(self) -> list[TaskTarget]:
        return [target for target in self.routes.targets if isinstance(target, TaskTarget)]

    def start_running(self, loop: Loop) -> None:
        self._forget_dead_loops()
        self.running.append(loop)
        self._rehost()

    def stop_running(self, loop: Loop) -> None:
        with self._lock:
            for index in reversed(range(len(self.running))):  # the loop's oldest entry goes last
                if self.running[index] == loop:
                    del self.running[index]
                    break
            self._rehost()

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Host async handlers on the current loop, for as long as no `running()` does."""
        self._forget_dead_loops()
        stand_ins = self._stand_ins  # read once, as a forked child gets a new one
        loop = require_loop()
        with self._lock:
            stand_ins[loop] += 1
        try:
            self._rehost()
            yield
        finally:
            with self._lock:
                stand_ins -= Counter([loop])
            self._rehost()

    def after_fork(self) -> None:
        self._forget_loops()
        self.losses.reset()
        self.failed_writes_told = 0
        for target in self._targets.values():
            target.after_fork()

    def _log_loss(self, name: str, data: dict[str, object]) -> None:
        self.publish(Event._unchecked(name, data, clock.wall_ns(), self.steps.latest, None))

    def _forget_loops(self) -> None:
        self._lock = native.RLock()
        self.running: list[Loop] = []  # one entry for each `running()`, oldest first
        self.leaving: list[object] = []  # those of them that are draining
        self._stand_ins: Counter[Loop] = Counter()  # loops that wait in `aflush`

    def _forget_dead_loops(self) -> None:
        dead = [loop for loop in self.running if not loop.is_alive()]
        for loop in dead:
            self.stop_running(loop)

    def _refresh(self) -> None:
        with self._lock:
            # A loop, since a finalizer or signal handler on this thread may get in between.
            while (targets := (*self._targets.values(),)) != self.routes.targets:
                self.routes = Routes(targets)
            if targets:
                _in_use.add(self)
            else:
                _in_use.discard(self)
            self._rehost()
            for listener in self.on_change:
                listener()

    def _rehost(self) -> None:
        """Move each async handler to the loop that registered it, or else to the oldest."""
        with self._lock:
            loops = [*self.running, *self._stand_ins]
            # A wider fixture's loop is paused while a test runs on its own.
            turning = [loop for loop in loops if not loop.is_paused()]
            hosts = turning or loops
            oldest = hosts[0] if hosts else None
            for target in self.async_targets():
                is_at_home = target.home in self.running and target.home in hosts
                target.move_to(target.home if is_at_home else oldest)


def _reset_in_child() -> None:
    for router in routers:
        router.after_fork()


after_fork(Layer.EVENTS, _reset_in_child)
