"""Putting a bus back as it was, so that one test leaves nothing to the next."""

from typing import NamedTuple

from asyncmon._events.delivery.tasks import TaskTarget
from asyncmon._events.draining import wait_for_dispatch
from asyncmon._events.handle import unregister
from asyncmon._metrics.registry import Registry
from asyncmon._metrics.series.family import Family
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.labels import LabelKey


class _SavedFamily(NamedTuple):
    family: Family
    info: SeriesInfo
    labels: set[LabelKey]  # of the series that it had


class Checkpoint:
    """Starts a bus with no samples, losses or step. `restore` puts back what was set up before."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        router = registry.router
        self._forget_samples()
        self._step = router.steps.latest
        self._is_secret = router.is_secret
        self._targets = {target.counts for target in router.routes.targets}
        self._timers = {flight.timer for flight in registry.in_flight()}
        self._families = [
            _SavedFamily(family, family.info, set(family.cells))
            for family in list(registry.families.values())
        ]
        self._kinds = registry.kinds.copy()
        self._polls = registry.polls.copy()
        self._default_length = registry.windows.default_length
        self._failures: list[tuple[str, BaseException]] = []
        router.steps.move_to(None)
        router.losses.reset()
        router.losses.on_failure.append(self._note_failure)

    def take_failures(self) -> list[tuple[str, BaseException]]:
        """Each handler that has raised since the last call, with its error."""
        failures = self._failures
        self._failures = []
        return failures

    def restore(self) -> None:
        """Undo all that was set up and recorded since. Failures are still noted, until `close`."""
        router = self._registry.router
        self._forget_samples()
        for target in router.routes.targets:
            if target.counts not in self._targets:
                if isinstance(target, TaskTarget):
                    target.abandon(None)  # its loop is over, which is worth no warning here
                unregister(router, target)
        for flight in self._registry.in_flight():
            if flight.timer not in self._timers:
                flight.timer.cancel()
        self._restore_polls()
        self._restore_series()
        self._registry.windows.forget_samples()  # again, for what handlers recorded as they ended
        router.steps.move_to(self._step)
        router.is_secret = self._is_secret

    def close(self) -> None:
        losses = self._registry.router.losses
        losses.on_failure.remove(self._note_failure)
        losses.reset()

    def _restore_polls(self) -> None:
        for poll in set(self._registry.polls.values()) - set(self._polls.values()):
            poll.is_active = False
        self._registry.polls = self._polls

    def _restore_series(self) -> None:
        """Put the names, their options and their series back. Later handles work on, alone."""
        registry = self._registry
        registry.kinds = self._kinds
        registry.windows.set_default_length(self._default_length)
        registry.families = {saved.info.name: saved.family for saved in self._families}
        for family, info, labels in self._families:
            family.cells = {key: cell for key, cell in family.cells.items() if key in labels}
            family.describe(info)
        registry.forget_dropped_series()

    def _forget_samples(self) -> None:
        self._registry.windows.forget_samples()
        wait_for_dispatch()

    def _note_failure(self, owner: str, error: BaseException) -> None:
        self._failures.append((owner, error))
