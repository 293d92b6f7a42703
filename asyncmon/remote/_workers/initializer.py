"""`worker_initializer`, which joins a parent's side to its workers'."""

from collections.abc import Callable
from typing import Any

from asyncmon._bus import Bus, core_of, resolve_bus
from asyncmon._events.delivery.target import Target
from asyncmon._runtime import identity
from asyncmon._runtime.checks import brief, check_timeout
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Phase, at_exit
from asyncmon.remote._copies import forked_copies
from asyncmon.remote._workers import parent, protocol, worker


def worker_initializer(
    then: Callable[..., object] | None = None, *, bus: Bus | None = None
) -> "WorkerInitializer":
    """A `worker_init_fn`, or a pool's `initializer`, that sends the workers' stats here.

    Their gauges, blocks in flight and watchdog reports come too. `then` is an initializer of your
    own, which gets the arguments.
    """
    if then is not None and not callable(then):
        raise TypeError(
            f"then must be a function, not {brief(then)}; as worker_init_fn or initializer, "
            "pass worker_initializer(), with the parentheses"
        )
    return WorkerInitializer(resolve_bus(bus), then)


class WorkerInitializer:
    """Made in the parent, and called in each worker. It pickles if `then` does."""

    def __init__(self, bus: Bus, then: Callable[..., object] | None) -> None:
        core = core_of(bus)
        self._bus = bus
        self._then = then
        self._parent = identity.token()
        self._address = parent.listening_address()
        self._bus_token = core.token
        self._from_import: tuple[Target, ...] = ()  # a spawned worker's copies of the handlers

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_from_import": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # By now a spawned worker has imported the script, and so made the parent's handlers again.
        vars(self).update(state)
        self._from_import = core_of(self._bus).targets

    def __call__(self, *args: object) -> None:
        if identity.token() != self._parent:  # a pool of threads needs nothing
            copies = [*self._from_import, *forked_copies(core_of(self._bus))]
            worker.attach(self._bus, self._address, self._bus_token, copies)
        if self._then is not None:
            self._then(*args)

    def flush(self, timeout: float | None = 5.0) -> bool:
        """Wait until this process's stats have all that its workers recorded so far."""
        return parent.fetch(core_of(self._bus), Deadline(check_timeout(timeout)))


def _at_exit(deadline: Deadline) -> None:
    """Take in the last samples of this process's workers, and then send all to its parent."""
    parent.fetch(None, Deadline(min(deadline.left or 0, protocol.PATIENCE / 2)))
    worker.leave(Deadline(min(deadline.left or 0, protocol.PATIENCE)))


at_exit(Phase.WORKERS, _at_exit)
