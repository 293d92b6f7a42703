"""Accelerators for a machine that has none, with the behaviour that makes the real ones hard.

What the events do follows torch's c10/cuda/impl/CUDAGuardImpl.h and aten/src/ATen/mps/MPSEvent.mm.
"""

import contextlib
import os
import threading
import types

import torch
from torch.utils._pytree import tree_map

from asyncmon._torch import streams

ABORTED = 134
GLOBAL, RELAXED = 0, 2
_READS = torch.ops.aten._local_scalar_dense.default, torch.ops.aten._to_copy.default


class _Thread(threading.local):
    device = 0
    mode = GLOBAL
    is_capturing = False
    stream = None


class StandIn:
    """Two GPUs, of which this thread uses the second. Call it to put a tensor there."""

    def __init__(self, monkeypatch, kind="cuda"):
        self.device = torch.device(kind, 1 if kind == "cuda" else 0)
        self.thread = _Thread()
        self.thread.device = self.device.index
        self.contexts = {self.device.index}
        self.reads, self.waits = [], []  # the threads that copied to the host, and that waited
        self.reachable = threading.Event()
        self.reachable.set()
        self.has_later_work = False  # on the job's stream, after all events; it never ends
        self.is_polled = threading.Event()
        self.seconds = 0.0  # of work that it has been given
        self.is_broken = False
        self.live_events = 0
        self._capture_faults = None
        accelerator = torch.accelerator
        monkeypatch.setattr(accelerator, "current_accelerator", lambda: torch.device(kind))
        monkeypatch.setattr(accelerator, "is_available", lambda: True)
        monkeypatch.setattr(accelerator, "current_stream", self._stream)
        monkeypatch.setattr(torch, "Event", lambda device, enable_timing: _Event(self))
        monkeypatch.setattr(torch.cuda, "device", self._guard)
        monkeypatch.setattr(torch.cuda, "stream", self._on_stream)
        monkeypatch.setattr(streams, "_reading_stream", lambda device: "another stream")
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: kind == "cuda")
        monkeypatch.setattr(
            torch.cuda, "is_current_stream_capturing", lambda: self.thread.is_capturing
        )
        monkeypatch.setattr(torch.mps, "synchronize", lambda: self.wait(self.waits))
        monkeypatch.setattr(streams, "_capture_mode_exchange", lambda: self._exchange_mode)

    def __call__(self, tensor):
        return _Tensor(tensor, self)

    def work(self, seconds):
        self.seconds += seconds

    @contextlib.contextmanager
    def graph(self):
        """A capture in torch's default mode, which any thread's wait ruins."""
        self._capture_faults, self.thread.is_capturing = [], True
        try:
            yield
        finally:
            faults, self._capture_faults = self._capture_faults, None
            self.thread.is_capturing = False
        if faults:
            raise RuntimeError(f"the capture was invalidated by {faults}")

    def call(self):
        """Any call of the runtime leaves a context on the thread's device."""
        self.contexts.add(self.thread.device)
        if self.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def wait(self, log):
        self.ask(log)
        assert self.reachable.wait(60)
        assert self.thread.stream or not self.has_later_work, "this would wait for ever"

    def ask(self, log):
        log.append(threading.get_ident())
        self.call()
        if self._capture_faults is not None and self.thread.mode != RELAXED:
            self._capture_faults.append("a wait")
            raise RuntimeError("operation not permitted when stream is capturing")

    def _stream(self, device):
        index = self.thread.device if device.index is None else device.index
        return types.SimpleNamespace(device=torch.device(device.type, index))

    @contextlib.contextmanager
    def _guard(self, index):
        before, self.thread.device = self.thread.device, index
        self.contexts.add(index)
        try:
            yield
        finally:
            self.thread.device = before

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self.thread.stream = self.thread.stream, stream
        try:
            yield
        finally:
            self.thread.stream = before

    def _exchange_mode(self, mode):
        self.thread.mode, mode[0] = mode[0], self.thread.mode
        return 0


class _Event:
    def __init__(self, owner):
        self._owner, self._pid, self._is_done = owner, os.getpid(), False
        owner.live_events += 1

    def record(self, stream):
        self._owner.call()
        self._at, self._is_captured = self._owner.seconds, self._owner.thread.is_capturing

    def query(self):
        assert not self._is_captured, "the event was recorded in a capturing stream"
        self._owner.ask(self._owner.waits)
        self._is_done = self._owner.reachable.is_set()
        self._owner.is_polled.set()
        return self._is_done

    def elapsed_time(self, end):
        assert self._owner.device.type != "mps", "once the events are done, this waits for ever"
        assert self._is_done
        assert end._is_done
        self._owner.call()
        return (end._at - self._at) * 1000

    def __del__(self, getpid=os.getpid, abort=os._exit, code=ABORTED):
        if getpid() != self._pid:
            abort(code)
        self._owner.live_events -= 1
        self._owner.contexts.add(self._owner.thread.device)


class _Tensor(torch.Tensor):
    @staticmethod
    def __new__(cls, inner, owner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device="meta")
        self.inner, self.owner = inner, owner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def device(self):
        return self.owner.device

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        owner = (args[0][0] if isinstance(args[0], list) else args[0]).owner
        if op in _READS:
            owner.wait(owner.reads)
        args = tree_map(lambda each: each.inner if isinstance(each, cls) else each, args)
        result = op(*args, **(kwargs or {}))
        return result if op in _READS else tree_map(owner, result)
