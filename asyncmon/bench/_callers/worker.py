"""The child's side of a process caller.

It sends None when it has started, gets the job, sends None when it is warm, and gets the start
time. It then sends batches of calls and a `Done`, and stops early at any message. A `Failure` can
take the place of anything it sends.
"""

import io
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import Synchronized
from typing import Any, Self

from asyncmon._events.secrets import mask
from asyncmon._runtime import clock
from asyncmon._runtime.threads import Thread
from asyncmon.bench._callers.caller import SyncCaller
from asyncmon.bench._callers.records import Recorder
from asyncmon.bench._callers.replies import describe
from asyncmon.bench._callers.schedule import PlannedCall, Schedule
from asyncmon.bench._callers.threads import caller_name
from asyncmon.bench._callers.trace import Trace
from asyncmon.bench._callers.usage import Footprint, FootprintMeter
from asyncmon.bench._callers.workload import Workload
from asyncmon.bench._config import BenchmarkConfig, has_arrivals

_CLAIM_NS = 500_000  # Claims grow until their calls take about this long.
_LONGEST_POLL = 3600  # seconds; the system refuses a timeout that is too long


@dataclass(frozen=True)
class Done:
    """The last message of a process that ran to the end."""

    gave_up: bool
    usage: Footprint
    trace: dict[str, Any] | None


@dataclass(frozen=True)
class Failure:
    """An exception in transit. Not every exception survives pickling, but its text does."""

    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        lines = traceback.format_exception(error)
        return cls(pickled, describe(error), mask("".join(lines)))

    def rebuild(self, origin: str) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        with suppress(Exception):
            error = pickle.loads(self.pickled)
        error.add_note(f"In the process of {origin}:\n{self.traceback.rstrip()}")
        return error


def main(
    index: int, config: BenchmarkConfig, pipe: Connection, claimed: "Synchronized[int]"
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    Thread("asyncmon parent watch", _exit_with_parent)
    outcome: Done | Failure
    try:
        outcome = _serve(index, config, pipe, claimed)
    except BaseException as error:
        outcome = Failure.of(error)
    with suppress(OSError):
        pipe.send(outcome)


def _serve(
    index: int, config: BenchmarkConfig, pipe: Connection, claimed: "Synchronized[int]"
) -> Done:
    stop = threading.Event()
    recorder = Recorder(pipe.send)
    trace = Trace() if config.profiler_output_path else None
    pipe.send(None)
    with ExitStack() as stack:
        state, workload = _unpack(pipe.recv())
        if state:
            process_state, thread_state = state
            process_state.install()
            stack.enter_context(thread_state.applied())
        meter = stack.enter_context(FootprintMeter())
        caller = stack.enter_context(closing(SyncCaller(index, workload, config, stop)))
        schedule = Schedule(workload.inputs, config)
        caller.warm_up()
        if trace:
            trace.name_this_thread(caller_name(index))
            trace.start()
            stack.callback(trace.stop)
        pipe.send(None)
        start_ns = pipe.recv()
        # After this flush the listener has nothing to send, and the pipe is this thread's again.
        stack.callback(recorder.flush)
        Thread(
            "asyncmon listener", lambda: _listen(pipe, stop, recorder, start_ns, config.interval)
        )
        meter.start()
        caller.measure(_share(schedule, claimed, config), start_ns, recorder)
        usage = meter.read()
    document = trace.document() if trace else None
    return Done(recorder.gave_up, usage, document)


def _unpack(job: bytes) -> tuple[Any, Workload]:
    """The torch state and the workload, which the parent has pickled part by part."""
    file = io.BytesIO(job)
    try:
        state, model, inputs, check, tokens = (pickle.load(file) for _ in range(5))
    except Exception as error:
        raise TypeError(
            f"a process cannot load the model or its inputs ({describe(error)}): define their "
            "classes and functions at the top level of a module that it can import, not in a "
            "notebook or under `if __name__ == '__main__':`"
        ) from error
    return state, Workload(model, inputs, check, tokens)


def _share(
    schedule: Schedule, claimed: "Synchronized[int]", config: BenchmarkConfig
) -> Iterator[PlannedCall]:
    """The calls that this process claims, out of those that every process draws alike.

    Fast back-to-back calls are claimed by the handful, since a claim costs microseconds.
    """
    calls = iter(schedule)
    lock = claimed.get_lock()
    counter = claimed.get_obj()
    position = 0  # how far this process has read the schedule
    size = 1  # how many calls to claim next
    while config.duration or position < config.num_iters:
        with lock:
            first = counter.value
            counter.value = first + size
        claimed_ns = clock.real_ns()
        taken_by_others = first - position
        yield from itertools.islice(calls, taken_by_others, taken_by_others + size)
        position = first + size
        if not has_arrivals(config) and clock.real_ns() - claimed_ns < _CLAIM_NS:
            size *= 2
        else:
            size = max(size // 2, 1)


def _listen(
    pipe: Connection, stop: threading.Event, recorder: Recorder, start_ns: int, interval: float
) -> None:
    """Send the calls at the edge of each interval, even if a call is stuck, until told to stop."""
    with suppress(OSError):
        while True:
            elapsed = (clock.real_ns() - start_ns) / 1e9
            until_edge = interval - elapsed % interval
            if pipe.poll(min(until_edge, _LONGEST_POLL)):
                break
            recorder.flush()
    stop.set()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
