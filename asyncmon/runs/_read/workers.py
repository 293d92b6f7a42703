"""Processes that read a large run's logs side by side.

They only save time. A job that fails in one, or whose process is killed, is left to the caller.
A `ProcessPoolExecutor` would not do: it hangs if a worker dies while it sends its result, and its
workers outlive a parent that is killed. These end at their next word, which nobody takes.
"""

import contextlib
import math
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import IO, Generic, TypeVar

from asyncmon._probes.resources.limits import cpu_limit

T = TypeVar("T")

Job = Callable[[Callable[[int], None]], T]
"""It can be pickled. It calls its argument with how many bytes it has read so far."""

_BYTES_A_WORKER = 2**24  # which take about as long to read as a process takes to start
_BYTES_A_WORD = 2**20
_LOOK_EVERY = 0.1  # seconds


def worth_starting(sizes: Sequence[int]) -> int:
    """How many workers would speed up reading logs of these sizes. It is 0 or at least 2."""
    beside_largest = sum(sizes) - max(sizes, default=0)
    count = min(len(sizes), 1 + beside_largest // _BYTES_A_WORKER, math.ceil(cpu_limit()))
    return count if count > 1 else 0


class Workers(Generic[T]):
    """After `start`, it runs the jobs in order until it is closed."""

    def __init__(self, jobs: Sequence[Job[T]]) -> None:
        self._jobs = jobs
        self._positions = [0] * len(jobs)
        self._results: dict[int, futures.Future[T | None]] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._threads: futures.ThreadPoolExecutor | None = None

    def start(self, count: int) -> None:
        with contextlib.suppress(OSError):  # the system allows no more
            for _ in range(count):
                self._processes.append(_new_process())
                self._idle.put(self._processes[-1])
        if self._processes:
            self._threads = futures.ThreadPoolExecutor(len(self._processes))
            for number in range(len(self._jobs)):
                self._results[number] = self._threads.submit(self._have_done, number)

    def bytes_read(self) -> int:
        return sum(self._positions)

    def wait_for(self, number: int) -> Iterator[None]:
        """It yields now and then until that job has ended."""
        result = self._results.get(number)
        while result is not None and futures.wait([result], _LOOK_EVERY).not_done:
            yield

    def take(self, number: int) -> T | None:
        """None if no worker has done that job."""
        result = self._results.pop(number, None)
        return None if result is None else result.result()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with contextlib.suppress(OSError), process:  # which closes its pipes, and waits for it
                pass

    def _have_done(self, number: int) -> T | None:
        process = self._idle.get()
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            _send(self._jobs[number], process.stdin)
            while type(word := pickle.load(process.stdout)) is int:
                self._positions[number] = word
        except Exception:  # a dead worker's pipe holds anything, and unpickling raises many kinds
            process.kill()
            process.wait()
            self._positions[number] = 0
            return None
        finally:
            self._idle.put(process)
        result: T = word
        return result


def _new_process() -> "subprocess.Popen[bytes]":
    """It imports what this one would, and nothing else that lies in the current folder."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # the caller meets the same error, and has the say on Ctrl-C
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
    )


def serve() -> None:
    """A worker's whole life."""
    told = 0

    def note(position: int) -> None:
        nonlocal told
        if abs(position - told) >= _BYTES_A_WORD:
            told = position
            _send(position, sys.stdout.buffer)

    while True:
        job = pickle.load(sys.stdin.buffer)
        _send(job(note), sys.stdout.buffer)


def _send(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    pipe.flush()
