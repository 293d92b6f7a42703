"""`sample_stacks`: entering and leaving it."""

from typing import Self

from asyncmon._bus import Bus, core_of
from asyncmon._core import Core
from asyncmon._probes.sampling import sampler
from asyncmon._runtime.checks import Duration, check_duration


def sample_stacks(interval: Duration = 0.02, *, bus: Bus | None = None) -> "StackWatch":
    """Sample where all threads run and wait, and where tasks await. Use `with` or `async with`.

    It logs an `asyncmon.stacks` event for each window, which a handler hears only if it names that
    in full. `track` does this already, and `Run.hotspots` reads the events. Samples are about
    `interval` seconds apart, or further if they would cost too much. No variable's value is logged.

    Blocks that overlap share their samples. Raises `ValueError` for an interval under 1 ms.
    """
    return StackWatch(core_of(bus), check_duration(interval, "interval"))


class StackWatch:
    """What `sample_stacks()` returns."""

    def __init__(self, core: Core, interval_ns: int) -> None:
        self._subscription = sampler.Subscription(core, interval_ns, wants=lambda window: True)
        self._entries: list[object] = []  # it may be entered again before it is left

    def __enter__(self) -> Self:
        self._entries.append(object())
        try:
            sampler.subscribe(self._entries[-1], self._subscription)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._entries:
            sampler.unsubscribe(self._entries[-1])
            self._entries.pop()  # last, so that it can be left again after Ctrl-C

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__()
