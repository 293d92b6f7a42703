"""Putting a bus back as it was, so that one test leaves nothing to the next."""

from asyncmon._events.delivery.tasks import TaskTarget
from asyncmon._events.draining import wait_for_dispatch
from asyncmon._events.handle import unregister
from asyncmon._metrics.registry import Registry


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
        self._restore_stats = registry.checkpoint()
        self._failures: list[tuple[str, BaseException]] = []
        router.steps.move_to(None)
        router.losses.reset()
        router.losses.on_failure.append(self._note_failure)

    def take_failures(self) -> list[tuple[str, BaseException]]:
        """Each handler that has raised since the last call, with its error."""
        failures, self._failures = self._failures, []
        return failures

    def restore(self) -> None:
        """Failures are still noted afterwards, until `close`."""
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
        self._restore_stats()
        self._registry.windows.forget_samples()  # again, for what handlers recorded as they ended
        router.steps.move_to(self._step)
        router.is_secret = self._is_secret

    def close(self) -> None:
        losses = self._registry.router.losses
        losses.on_failure.remove(self._note_failure)
        losses.reset()

    def _forget_samples(self) -> None:
        self._registry.windows.forget_samples()
        wait_for_dispatch()

    def _note_failure(self, owner: str, error: BaseException) -> None:
        self._failures.append((owner, error))
