"""Keeping one test's samples, steps, configuration and handlers from the next."""

import dataclasses

from asyncmon._bus import Bus
from asyncmon._events.draining import flush_couriers
from asyncmon._events.handle import unregister
from asyncmon._events.tasks import TaskTarget
from asyncmon._runtime.complaints import forget_topics


class Isolation:
    """Starts `bus` with no samples and no step. `end` puts back what was set up before."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        registry, router = bus._registry, bus._router
        registry.forget_samples()
        flush_couriers()
        forget_topics()
        self._step, router.step = router.step, None
        self._window_size = registry.window_size
        self._targets = {target.ledger for target in router.routes.targets}
        self._flights = set(registry.in_flight())
        self._families = {
            family: (dataclasses.replace(family.options), set(family.series))
            for family in list(registry.families.values())
        }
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
        registry, router = self._bus._registry, self._bus._router
        registry.forget_samples()
        flush_couriers()
        for target in router.routes.targets:
            if target.ledger not in self._targets:
                if isinstance(target, TaskTarget):
                    target.abandon(None)  # its loop is over, which is worth no warning here
                unregister(router, target)
        for timer in set(registry.in_flight()) - self._flights:
            timer._cancel()
        self._restore_stats()
        router.step = self._step
        try:
            self.check_handlers()
        finally:
            router.losses.on_failure.remove(self._note_failure)
            router.losses.reset()

    def _restore_stats(self) -> None:
        registry = self._bus._registry
        registry.forget_samples()  # again, for what the handlers recorded as they ended
        registry.window_size = self._window_size
        registry.unlabelled.clear()
        for name, family in registry.families.copy().items():
            options, series = self._families.get(family, (None, set()))
            for labels in family.series.keys() - series:
                del family.series[labels]
            if options is None:  # a handle that outlives the test keeps working, on its own
                del registry.families[name]
            else:
                vars(family.options).update(vars(options))

    def _note_failure(self, owner: str, error: BaseException) -> None:
        self._failures.append((owner, error))
