"""Keeping one test's samples, steps, configuration and handlers from the next."""

from asyncmon._bus import Bus, core_of
from asyncmon._runtime.warn import forget_topics


class Isolation:
    """Starts `bus` with no samples and no step. `end` puts back what was set up before."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._checkpoint = core_of(bus).checkpoint()
        forget_topics()

    def check_handlers(self) -> None:
        """Raise `AssertionError` if a handler has raised since the last check."""
        __tracebackhide__ = True
        self._bus.flush()
        failures = self._checkpoint.take_failures()
        if not failures:
            return
        owner, error = failures[0]
        message = f"asyncmon {owner} raised {error!r}"
        if len(failures) > 1:
            message += f" (and {len(failures) - 1} more failures)"
        raise AssertionError(message) from error

    def end(self) -> None:
        __tracebackhide__ = True
        self._checkpoint.restore()
        try:
            self.check_handlers()
        finally:
            self._checkpoint.close()
