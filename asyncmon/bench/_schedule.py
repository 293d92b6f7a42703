"""Which input each call gets, and when it is due.

Callers draw tickets 0, 1, 2... from one counter. A ticket's input and arrival time follow from
the seed alone, so every caller works them out for itself. No queue exists, and none can grow.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from asyncmon.bench._config import BenchmarkConfig
from asyncmon.bench._workload import Input

_BLOCK = 1024

Call = tuple[Input, int]
"""An input, and its arrival time on the real clock, or 0 if calls run back to back."""


def warm_up_calls(inputs: Sequence[Input], config: BenchmarkConfig, caller: int) -> Iterator[Call]:
    """Take the inputs in turn, so that as many of their shapes as possible are warm."""
    count = config.num_warmup_iters
    return ((inputs[i % len(inputs)], 0) for i in range(caller * count, (caller + 1) * count))


def measured_calls(
    inputs: Sequence[Input], config: BenchmarkConfig, tickets: Iterable[int], start_ns: int
) -> Iterator[Call]:
    """One caller's share of the run."""
    blocks = _blocks(len(inputs), config, start_ns)
    last = config.num_iters if config.duration is None else 2**63
    block_start, block_end = 0, 0
    picks: list[int] = []
    dues: list[int] = []
    for ticket in tickets:
        if ticket >= block_end:
            if ticket >= last:
                return
            skipped = (ticket - block_end) // _BLOCK
            picks, dues = (a.tolist() for a in next(itertools.islice(blocks, skipped, None)))
            block_start = block_end + skipped * _BLOCK
            block_end = min(block_start + _BLOCK, last)
        place = ticket - block_start
        yield inputs[picks[place]], dues[place]


def _blocks(
    input_count: int, config: BenchmarkConfig, start_ns: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    # Two streams, so that arrivals do not depend on how many inputs there are.
    picker, timer = np.random.default_rng(config.seed).spawn(2)
    dues = np.zeros(_BLOCK, np.int64)
    elapsed = 0.0
    for first in itertools.count(0, _BLOCK):
        if config.rate is not None:
            if config.arrivals == "poisson":
                offsets = elapsed + timer.exponential(1 / config.rate, _BLOCK).cumsum()
                elapsed = offsets[-1]
            else:
                offsets = np.arange(first, first + _BLOCK) / config.rate
            dues = start_ns + np.minimum(np.rint(offsets * 1e9), 2.0**62).astype(np.int64)
        yield picker.integers(input_count, size=_BLOCK), dues
