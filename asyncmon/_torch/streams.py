"""Events on a device's stream, and using a device from a thread that is not its user's.

Invariant: an event is recorded, read and destroyed with its own device selected, and only in the
process that made it. torch's event calls end by selecting the thread's earlier device, which is
GPU 0 in a new thread, and that makes a context there. In a forked child they abort the process.
"""

import contextlib
import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_FIRST_PAUSE = 5e-5  # seconds
_LONGEST_PAUSE = 5e-3


class Mark:
    """The end of the work that a device's current stream has been given so far."""

    __slots__ = ("_event", "_pid", "_tensors", "device")

    def __init__(self, event: torch.Event, device: torch.device, tensors: object) -> None:
        self._pid = os.getpid()  # the only call comes first, so `__del__` finds all fields or none
        self._event = event
        self.device = device
        self._tensors = tensors

    def wait(self) -> None:
        """Poll until the work is done. CUDA's own wait keeps a core busy, and ignores Ctrl-C."""
        pause = _FIRST_PAUSE
        while not self._event.query():
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def seconds_since(self, start: "Mark") -> float:
        """Wait for both marks, and return the time between them."""
        start.wait()
        self.wait()
        return start._event.elapsed_time(self._event) / 1000  # noqa: SLF001

    def __del__(  # the defaults outlive the module's globals
        self,
        getpid: Callable[[], int] = os.getpid,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
        leak: Callable[[Any], object] = ctypes.pythonapi.Py_IncRef,
        pointer: Callable[[Any], object] = ctypes.py_object,
    ) -> None:
        if getpid() != self._pid or is_finalizing():
            leak(pointer((self._event, self._tensors)))  # a global would be cleared at exit
            return
        with contextlib.suppress(RuntimeError), _selected(self.device):
            del self._event


def mark(device: torch.device, *, timed: bool = False, tensors: object = None) -> Mark | None:
    """Mark the device's current stream. None for a device that has no streams.

    Raises `RuntimeError` for one that has failed. A forked child frees none of `tensors`.
    """
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        return None
    stream = torch.accelerator.current_stream(device)
    with _selected(stream.device):
        event = torch.Event(device, enable_timing=timed)
        event.record(stream)
    return Mark(event, stream.device, tensors)


def try_mark(device: torch.device, *, timed: bool = False, tensors: object = None) -> Mark | None:
    """`mark`, but None also for a device that has failed."""
    with contextlib.suppress(RuntimeError):
        return mark(device, timed=timed, tensors=tensors)
    return None


def is_timeable(device: torch.device) -> bool:
    """Whether its work can be timed, and its values read, without waiting for it. Not so on MPS."""
    return device.type in ("cuda", "xpu")


def is_capturing() -> bool:
    """Whether this thread's work is going into a CUDA or XPU graph, and so does not run now."""
    backend: Any
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            with contextlib.suppress(AttributeError, RuntimeError):  # XPU's graphs are recent
                return bool(backend.is_current_stream_capturing())
    return False


@contextlib.contextmanager
def reading_from(device: torch.device) -> Iterator[None]:
    """Let this thread wait for `device` and copy from it, whatever other threads do.

    On CUDA the copies run on a stream of their own, so wait for a tensor's mark first.
    """
    with _selected(device):
        if device.type != "cuda":
            yield
            return
        with _relaxed_capture_mode(), torch.cuda.stream(_reading_stream(device)):
            yield


@functools.cache
def _reading_stream(device: torch.device) -> torch.cuda.Stream:
    """On the job's stream, a copy would wait for all later work too, even a hung collective.

    torch hands out each priority's streams in turn, and captures graphs on those of priority 0.
    """
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """In any other mode, a wait while some thread captures a graph fails and ruins the capture."""
    exchange = _capture_mode_exchange()
    mode = ctypes.pointer(ctypes.c_int(_RELAXED))
    is_relaxed = exchange is not None and exchange(mode) == 0
    try:
        yield
    finally:
        if exchange is not None and is_relaxed:
            exchange(mode)


def _selected(device: torch.device) -> AbstractContextManager[object]:
    """On leaving, torch's guard goes back to the earlier device without making a context there."""
    guard = getattr(getattr(torch, device.type, None), "device", None)
    return contextlib.nullcontext() if guard is None else guard(device.index)


@functools.cache
def _capture_mode_exchange() -> Callable[[Any], int] | None:
    """torch has no call for it. Except on Windows, it is found in the runtime that torch loaded."""
    runtime = "hip" if torch.version.hip else "cuda"
    name = f"{runtime}ThreadExchangeStreamCaptureMode"
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)  # noqa: SLF001
