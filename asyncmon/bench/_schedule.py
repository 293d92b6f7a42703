"""Which input each call gets, and when it is due.

Both follow from the seed alone and are drawn a block at a time. Arrivals that wait for a caller
are simply not drawn yet, so overload takes no memory.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from asyncmon.bench._config import BenchmarkConfig
from asyncmon.bench._workload import Input

_BLOCK = 1024

Call = tuple[Input, int]
"""An input, and its arrival time in nanoseconds, or 0 if calls run back to back."""


def warm_up_calls(inputs: Sequence[Input], config: BenchmarkConfig, caller: int) -> Iterator[Call]:
    """Take the inputs in turn, so that as many of their shapes as possible are warm."""
    count = config.num_warmup_iters
    return ((inputs[i % len(inputs)], 0) for i in range(caller * count, (caller + 1) * count))


class Schedule:
    """A run's calls, timed from its start. Each goes to just one of those who iterate."""

    def __init__(self, inputs: Sequence[Input], config: BenchmarkConfig) -> None:
        calls = itertools.chain.from_iterable(_blocks(inputs, config))
        self._undrawn = calls if config.duration else itertools.islice(calls, config.num_iters)
        self._drawn: deque[Call] = deque()
        self._drawing = threading.Lock()
        self._draw()  # The first block is the slow one, and must not fall in the measured phase.

    def __iter__(self) -> Iterator[Call]:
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


def _blocks(inputs: Sequence[Input], config: BenchmarkConfig) -> Iterator[Iterator[Call]]:
    # Two streams, so that arrivals do not depend on how many inputs there are.
    picker, timer = np.random.default_rng(config.seed).spawn(2)
    dues = [0] * _BLOCK
    elapsed = 0.0
    for first in itertools.count(0, _BLOCK):
        if config.rate is not None:
            if config.arrivals == "poisson":
                offsets = elapsed + timer.exponential(1 / config.rate, _BLOCK).cumsum()
                elapsed = offsets[-1]
            else:
                offsets = np.arange(first, first + _BLOCK) / config.rate
            dues = np.minimum(np.rint(offsets * 1e9), 2.0**62).astype(np.int64).tolist()
        picks = picker.integers(len(inputs), size=_BLOCK).tolist()
        yield zip(map(inputs.__getitem__, picks), dues, strict=True)
