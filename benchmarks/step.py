"""What logging a training step costs, beside TensorBoard's `add_scalar` in the same process.

The work is ten records, three timers and `step()`, written by a `JsonlSink`. The peer writes as
many scalars. Both are flushed inside the measurement, so their writer threads are counted too.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

import asyncmon
from asyncmon.sinks import JsonlSink

Step = Callable[[int], None]
Logger = tuple[Step, Callable[[], object]]  # what to do after each step, and how to flush

RECORDS = [f"train/value{number}" for number in range(10)]
TIMERS = ["train/data", "train/forward", "train/backward"]
VALUES = np.random.default_rng(0).lognormal(size=1024).tolist()
NOTHING: Logger = (lambda step: None, lambda: None)


def with_asyncmon(samples: tuple[int, ...] = (1,)) -> Logger:
    def log(step: int) -> None:
        for sample in range(samples[step % len(samples)]):
            value = VALUES[(step + sample) % 1024]
            for name in RECORDS:
                asyncmon.record(name, value)
            for name in TIMERS:
                with asyncmon.timer(name):
                    pass
        asyncmon.step(step)

    return log, asyncmon.flush


@contextlib.contextmanager
def with_tensorboard(folder: Path) -> Iterator[Logger]:
    names = RECORDS + TIMERS

    def log(step: int) -> None:
        for name in names:
            writer.add_scalar(name, VALUES[step % 1024], step)

    with SummaryWriter(folder) as writer:
        yield log, writer.flush


def real_step() -> Callable[[], None]:
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(128, 256)

    def work() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return work


def run(logger: Logger, work: Callable[[], None], steps: int, clock: Callable[[], float]) -> float:
    log, flush = logger
    start = clock()
    for step in range(steps):
        work()
        log(step)
    flush()
    return (clock() - start) / steps


def show(title: str, ours: float, theirs: float, target: float) -> None:
    ratio = ours / theirs
    verdict = f"at most {target}: {'met' if ratio <= target else 'MISSED'}"
    print(f"{title:44}{ours * 1e6:6.0f} us against {theirs * 1e6:5.0f} us {ratio:6.2f}x  {verdict}")


def added_to_a_real_step(title: str, ours: Logger, theirs: Logger, target: float) -> None:
    """Runs of 32 steps take turns. Each logger's run is set against the bare ones around it."""
    work, added = real_step(), ([], [])
    before = run(NOTHING, work, 32, time.perf_counter)
    for _ in range(61):
        for logger, found in zip((ours, theirs), added, strict=True):
            logged = run(logger, work, 32, time.perf_counter)
            after = run(NOTHING, work, 32, time.perf_counter)
            found.append(logged - (before + after) / 2)
            before = after
    title = f"{title} of {before * 1e3:.1f} ms"
    show(title, *map(statistics.median, added), target)


def in_a_tight_loop(title: str, ours: Logger, theirs: Logger, target: float) -> None:
    rounds = [
        [run(logger, lambda: None, 300, time.process_time) for logger in (ours, theirs)]
        for _ in range(15)
    ]
    show(title, *map(statistics.median, zip(*rounds, strict=True)), target)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, with_tensorboard(Path(name, "board")) as peer:
        asyncmon.configure(window_size="step")
        with asyncmon.register_event_handler(JsonlSink(Path(name, "run.jsonl"))):
            in_a_tight_loop("CPU time in a tight loop", with_asyncmon(), peer, 0.12)
            in_a_tight_loop("  with 4 to 6 samples a window", with_asyncmon((4, 5, 6)), peer, 0.3)
            added_to_a_real_step("Added to a real step", with_asyncmon(), peer, 0.2)
        with asyncmon.track(Path(name, "tracked"), window_size="step"):
            added_to_a_real_step("  inside track, to a step", with_asyncmon(), peer, 0.2)


if __name__ == "__main__":
    main()
