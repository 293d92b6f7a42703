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

PlannedCall = tuple[Input, int]
"""An input, and its arrival time in nanoseconds, or 0 if calls run back to back."""


def warm_up_calls(
    inputs: Sequence[Input], config: BenchmarkConfig, caller: int
) -> Iterator[PlannedCall]:
    """Take the inputs in turn, so that as many of their shapes as possible are warm.

    Ahead of a sequential run they come from the end, so that its first are in no server's cache.
    """
    count = config.num_warmup_iters
    for index in range(caller * count, (caller + 1) * count):
        yield inputs[(~index if config.order == "sequential" else index) % len(inputs)], 0


class Schedule:
    """A run's calls, timed from its start. Each goes to just one of those who iterate."""

    def __init__(self, inputs: Sequence[Input], config: BenchmarkConfig) -> None:
        calls = _calls(inputs, config)
        self._undrawn = calls if config.duration else itertools.islice(calls, config.num_iters)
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
        with self._drawing:
            if self._drawn:
                return True
            block = list(itertools.islice(self._undrawn, _BLOCK))
            self._drawn += block
            return bool(block)


def _calls(inputs: Sequence[Input], config: BenchmarkConfig) -> Iterator[PlannedCall]:
    # Two generators, so that arrivals do not depend on how many inputs there are.
    picker, timer = np.random.default_rng(config.seed).spawn(2)
    join = itertools.chain.from_iterable
    picked: Iterator[Input] = itertools.cycle(inputs)
    if config.order == "random":
        picks = (picker.integers(len(inputs), size=_BLOCK).tolist() for _ in itertools.count())
        picked = map(inputs.__getitem__, join(picks))
    dues: Iterator[int] = itertools.repeat(0)
    if has_arrivals(config):
        blocks = (np.minimum(np.rint(times * 1e9), 2.0**62) for times in _times(config, timer))
        dues = join(block.astype(np.int64).tolist() for block in blocks)
    return zip(picked, dues, strict=False)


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
