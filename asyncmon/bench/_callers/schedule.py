"""Which input each call gets, and when it is due.

Both follow from the seed alone and are drawn a block at a time. Arrivals that wait for a caller
are simply not drawn yet, so overload takes no memory.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from asyncmon.bench._callers.workload import Input
from asyncmon.bench._config import BenchmarkConfig, has_arrivals

_BLOCK = 1024
_LATEST_NS = 2.0**62  # An int64 holds it, with the start's time added.

PlannedCall = tuple[Input, int]
"""An input, and its arrival time in nanoseconds, or 0 if calls run back to back."""


def warm_up_calls(
    inputs: Sequence[Input], config: BenchmarkConfig, caller: int
) -> Iterator[PlannedCall]:
    """Take the inputs in turn, so that as many of their shapes as possible are warm.

    Ahead of a sequential run they come from the end, so that its first are in no cache.
    """
    count = config.num_warmup_iters
    for index in range(caller * count, (caller + 1) * count):
        place = -1 - index if config.order == "sequential" else index
        yield inputs[place % len(inputs)], 0


class Schedule:
    """A run's calls, timed from its start. Each goes to just one of those who iterate."""

    def __init__(self, inputs: Sequence[Input], config: BenchmarkConfig) -> None:
        self._undrawn = _calls(inputs, config)
        if not config.duration:
            self._undrawn = itertools.islice(self._undrawn, config.num_iters)
        self._drawn: deque[PlannedCall] = deque()
        self._drawing = threading.Lock()
        self._draw()  # The first block is the slow one, and must not fall in the measured phase.

    def __iter__(self) -> Iterator[PlannedCall]:
        take = self._drawn.popleft
        while True:
            try:
                yield take()
            except IndexError:
                if not self._draw():
                    return

    def _draw(self) -> bool:
        """Refill, unless another caller has. False if no call is left."""
        with self._drawing:
            if self._drawn:
                return True
            block = list(itertools.islice(self._undrawn, _BLOCK))
            self._drawn += block
            return bool(block)


def _calls(inputs: Sequence[Input], config: BenchmarkConfig) -> Iterator[PlannedCall]:
    # Two generators, so that arrivals do not depend on how many inputs there are.
    picker, timer = np.random.default_rng(config.seed).spawn(2)
    flatten = itertools.chain.from_iterable
    picked: Iterator[Input] = itertools.cycle(inputs)
    if config.order == "random":
        picked = map(inputs.__getitem__, flatten(_picks(len(inputs), picker)))
    dues: Iterator[int] = itertools.repeat(0)
    if has_arrivals(config):
        dues = flatten(map(_in_nanoseconds, _times(config, timer)))
    return zip(picked, dues, strict=False)


def _picks(count: int, picker: np.random.Generator) -> Iterator[list[int]]:
    """Blocks of random indexes below `count`."""
    while True:
        yield picker.integers(count, size=_BLOCK).tolist()


def _in_nanoseconds(seconds: np.ndarray) -> list[int]:
    rounded = np.minimum(np.rint(seconds * 1e9), _LATEST_NS)
    nanoseconds: list[int] = rounded.astype(np.int64).tolist()
    return nanoseconds


def _times(config: BenchmarkConfig, timer: np.random.Generator) -> Iterator[np.ndarray]:
    """Blocks of arrival times, in seconds."""
    if config.rate is None:
        for first in range(0, len(config.arrivals), _BLOCK):
            yield np.array(config.arrivals[first : first + _BLOCK])
        return
    times = np.zeros(1)
    for first in itertools.count(0, _BLOCK):
        if config.arrivals == "poisson":
            times = times[-1] + timer.exponential(1 / config.rate, _BLOCK).cumsum()
        else:
            times = np.arange(first, first + _BLOCK) / config.rate
        yield times
