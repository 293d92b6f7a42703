"""Keeping one test's samples, steps, configuration and handlers from the next."""

from asyncmon._bus import Bus
from asyncmon._events.delivery.tasks import TaskTarget
from asyncmon._events.draining import wait_for_dispatch
from asyncmon._events.handle import unregister
from asyncmon._metrics.registry import registry_of
from asyncmon._runtime.warn import forget_topics


class Isolation:
    """Starts `bus` with no samples and no step. `end` puts back what was set up before."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._registry = registry = registry_of(bus)
        router = registry.router
        registry.windows.forget_samples()
        wait_for_dispatch()
        forget_topics()
        self._step, router.step = router.step, None
        self._is_secret = router.is_secret
        self._targets = {target.counts for target in router.routes.targets}
        self._flights = {flight.timer for flight in registry.in_flight()}
        self._restore_stats = registry.checkpoint()
        self._failures: list[tuple[str, BaseException]] = []
        router.losses.reset()
        router.losses.on_failure.append(self._note_failure)

    def check_handlers(self) -> None:
        """Raise `AssertionError` if a handler has raised since the last check."""
        __tracebackhide__ = True
        self._bus.flush()
        failures, self._failures = self._failures, []
        if failures:
            owner, error = failures[0]
            more = f" (and {len(failures) - 1} more failures)" if len(failures) > 1 else ""
            raise AssertionError(f"asyncmon {owner} raised {error!r}{more}") from error

    def end(self) -> None:
        __tracebackhide__ = True
        registry, router = self._registry, self._registry.router
        registry.windows.forget_samples()
        wait_for_dispatch()
        for target in router.routes.targets:
            if target.counts not in self._targets:
                if isinstance(target, TaskTarget):
                    target.abandon(None)  # its loop is over, which is worth no warning here
                unregister(router, target)
        for flight in registry.in_flight():
            if flight.timer not in self._flights:
                flight.timer.cancel()
        self._restore_stats()
        registry.windows.forget_samples()  # again, for what the handlers recorded as they ended
        router.step, router.is_secret = self._step, self._is_secret
        try:
            self.check_handlers()
        finally:
            router.losses.on_failure.remove(self._note_failure)
            router.losses.reset()

    def _note_failure(self, owner: str, error: BaseException) -> None:
        self._failures.append((owner, error))
