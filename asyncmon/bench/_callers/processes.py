"""The parent's side of process callers: start one, relay what it measures, and end it."""

import io
import multiprocessing
import pickle
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from asyncmon._runtime import clock, masks
from asyncmon.bench._callers import worker
from asyncmon.bench._callers.records import RecordedCalls, Recorder
from asyncmon.bench._callers.schedule import PlannedCall
from asyncmon.bench._callers.threads import Stopped, caller_name
from asyncmon.bench._callers.usage import Footprint
from asyncmon.bench._callers.workload import Workload, torch_loaded
from asyncmon.bench._config import BenchmarkConfig

START_LEAD_NS = 10_000_000
"""The start lies this far ahead, so that every process has heard of it by then."""
_GRACE = 5.0  # seconds for a process to end by itself
_POLL = 0.05  # seconds between looks at the stop


class ProcessPool:
    """Makes the process callers of one run."""

    def __init__(self, workload: Workload, config: BenchmarkConfig) -> None:
        # A fork would inherit the locks of torch's threads, and could not use an accelerator.
        self._context = multiprocessing.get_context("spawn")
        self._claimed = self._context.Value("q", 0)  # how many calls the processes have taken on
        self._workload = workload
        self._config = config
        self._outcomes: list[worker.Done] = []
        self._job: bytes | None = None  # the pickled workload, made once for all
        self._lock = threading.Lock()

    def traces(self) -> list[dict[str, Any]]:
        return [done.trace for done in self._outcomes if done.trace]

    def usage(self) -> Footprint:
        """Summed over the processes that ran to the end."""
        peak_memory = sum(done.usage.peak_memory for done in self._outcomes)
        cpu_time = sum((done.usage.cpu_time for done in self._outcomes), 0.0)
        core_wait = sum((done.usage.core_wait for done in self._outcomes), 0.0)
        return Footprint(peak_memory, cpu_time, core_wait)

    @contextmanager
    def caller(self, index: int, stop: threading.Event) -> Iterator["ProcessCaller"]:
        """Start a process, with this thread's torch state, and end it after the block."""
        ours, theirs = self._context.Pipe()
        process = self._context.Process(
            target=worker.main,
            args=(index, self._config, theirs, self._claimed),
            name=caller_name(index),
            daemon=True,
        )
        with ours:
            with theirs, self._lock:
                self._job = self._job or _pack(self._workload)
                if stop.is_set():
                    raise Stopped
                # It inherits the mask, which covers the seconds that its imports take.
                masks.call_blocking([signal.SIGINT], process.start)
            try:
                yield ProcessCaller(process, ours, self._job, stop, self._outcomes)
                process.join(_GRACE)
            finally:
                process.kill()
                process.join()


class ProcessCaller:
    """Stands in for the `SyncCaller` of another process."""

    def __init__(
        self,
        process: BaseProcess,
        pipe: Connection,
        job: bytes,
        stop: threading.Event,
        outcomes: list[worker.Done],
    ) -> None:
        self._process = process
        self._pipe = pipe
        self._job = job
        self._stop = stop
        self._outcomes = outcomes
        self._booted = False
        self._grace = 0.0  # Before the start there is nothing to wait for.
        self._give_up_ns: int | None = None

    def warm_up(self) -> None:
        self._receive()  # Sending any sooner would block, deaf to a stop, while Python starts.
        self._booted = True
        self._send(self._job)
        self._receive()

    def measure(self, calls: Iterable[PlannedCall], start_ns: int, recorder: Recorder) -> None:
        """Relay what the process measures. It draws the same `calls` itself, from the seed."""
        self._grace = _GRACE
        self._send(start_ns)
        message = self._receive()
        while isinstance(message, RecordedCalls):
            recorder.extend(message)
            message = self._receive()
        recorder.gave_up = message.gave_up
        if message.gave_up:
            self._stop.set()
        self._outcomes.append(message)

    def _send(self, message: object) -> None:
        with suppress(OSError):  # It died, which the next receive reports.
            self._pipe.send(message)

    def _receive(self) -> Any:
        while True:
            self._heed_stop()
            if wait([self._pipe], _POLL):
                break
            # A grandchild may hold the pipe open after the worker's death.
            if not self._process.is_alive() and not self._pipe.poll():
                raise self._death()
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(message, worker.Failure):
            raise message.rebuild(self._process.name)
        return message

    def _heed_stop(self) -> None:
        if not self._stop.is_set():
            return
        if self._give_up_ns is None:
            self._give_up_ns = clock.real_ns() + int(self._grace * 1e9)
            self._send(None)
        if clock.real_ns() >= self._give_up_ns:
            raise Stopped

    def _death(self) -> RuntimeError:
        self._process.join(_GRACE)
        code = self._process.exitcode
        how = f"exit code {code}"
        if code and code < 0:
            how = f"signal {-code} ({signal.strsignal(-code)})"
        message = f"the process of {self._process.name} (pid {self._process.pid}) died with {how}"
        if not self._booted:
            message += (
                ", before it had started. It imports your script again, so the script must be "
                "a file, and must run the benchmark under `if __name__ == '__main__':`"
            )
        return RuntimeError(message)


def _pack(workload: Workload) -> bytes:
    """Pickle the torch state, and then the workload's fields in their order."""
    state = None
    pickler: type[pickle.Pickler] = pickle.Pickler
    if torch_loaded():
        from asyncmon._torch.models import TorchPickler
        from asyncmon._torch.thread_state import ProcessState, ThreadState

        state = (ProcessState.capture(), ThreadState.capture())
        pickler = TorchPickler
    file = io.BytesIO()
    parts = {
        "the active torch modes": state,
        "the model": workload.model,
        "the inputs": workload.inputs,
        "check": workload.check,
        "tokens": workload.tokens,
    }
    for what, part in parts.items():
        try:
            pickler(file, pickle.HIGHEST_PROTOCOL).dump(part)
        except Exception as error:
            raise TypeError(
                f"cannot send {what} to a process ({error}): callers='process' takes what pickle "
                "can, such as a class or function at the top level of a module, as well as a "
                "ScriptModule or an ExportedProgram (itself, not its module()). "
                "For anything else use callers='thread'"
            ) from error
    return file.getvalue()
