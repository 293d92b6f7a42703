"""The timers and counters of a training loop, driven by hooks that mark where phases begin.

Invariant: at most one phase is running. A step's timer runs around the phases of one optimizer
step. It begins with the wait for data, before anyone knows that a batch will come, so a step that
has only waited may be dropped again.
"""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

import msgspec
import torch

import asyncmon as mon
from asyncmon._bus import core_of
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon.training import device_timer

F = TypeVar("F", bound=Callable[..., Any])
Phase = Literal["train/data", "train/forward", "train/backward", "train/optimizer"]
Pause = Literal["train/eval", "train/checkpoint"]

_STEP = "train/step"
_LONGEST_EVAL = 20.0  # seconds; well under the watchdog's default for a stall
_SEARCH_DEPTH = 4

_logger = logging.getLogger("asyncmon")


def harmless(hook: F) -> F:
    """For a method whose failure must not reach the training. Its first failure is logged."""
    has_failed = False

    @functools.wraps(hook)
    def call(*args: Any, **kwargs: Any) -> None:
        nonlocal has_failed
        try:
            hook(*args, **kwargs)
        except Exception:
            if not has_failed:
                has_failed = True
                _logger.exception("%s failed, so timings may be missing", hook.__qualname__)

    return cast(F, call)


def uncompiled(hook: F) -> F:
    """For a hook that a compiled model calls."""
    return cast(F, torch.compiler.disable(hook))


class _Block(msgspec.Struct):
    name: str
    timer: mon.Timer
    context: contextlib.AbstractContextManager[Any]

    def end(self) -> None:
        self.context.__exit__(None, None, None)

    def drop(self) -> None:
        self.timer.cancel()
        self.end()


class StepTimers:
    """It leaves alone each timer and counter that the program turns out to use itself."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.use_device(device)
        self.phase: str | None = None
        self.has_work = False
        """Whether the open step has done more than wait for data."""
        self._step: _Block | None = None
        self._phase: _Block | None = None
        self._is_first_step = True
        self._programs: set[str] = set()  # names that are not for us to use
        self._declared: set[str] = set()
        self._uncounted: Counter[str] = Counter()
        self._counted = {each.name: each.value for each in mon.collect() if each.kind == "counter"}

    def use_device(self, device: torch.device | None) -> None:
        # Not MPS, where timing the device would wait for it.
        self._device = device if device is not None and device.type in ("cuda", "xpu") else None

    def enter(self, phase: Phase | None) -> None:
        """End the running phase and begin this one, within a step. None is the step's own time."""
        if phase is not None and phase == self.phase:
            return
        if self._is_first_step:
            self._notice_programs_timers()
        self._end_phase()
        if self._step is None:
            self._step = self._begin(_STEP)
        if phase is not None:
            self._phase, self.phase = self._begin(phase), phase
            self.has_work |= phase != "train/data"

    def finish(self) -> None:
        """The optimizer has stepped."""
        self._end_phase()
        step, self._step = self._step, None
        self.has_work = self._is_first_step = False
        if step is not None:
            step.end()

    def cut_short(self) -> None:
        """After an error. A step that has done work counts, or its parts would exceed it."""
        if self.has_work:
            self.finish()
        self.idle()

    def pause(self, name: Pause) -> None:
        """Begin an evaluation or a checkpoint. Amid gradient accumulation, the step goes on."""
        block = self._phase
        if block is not None and block.name == name:
            # In pieces, or the watchdog would take a long evaluation for a stall.
            if name != "train/eval" or block.timer.elapsed < _LONGEST_EVAL:
                return
            self._end_phase()
        self.idle()
        self._notice_programs_timers()
        self._phase, self.phase = self._begin(name), name

    def idle(self) -> None:
        """End what is running. A wait for data that never came is not recorded."""
        if self.phase == "train/data":
            self.drop_phase()
        self._end_phase()
        if not self.has_work:
            self.drop()

    def drop_phase(self) -> None:
        block, self._phase, self.phase = self._phase, None, None
        if block is not None:
            block.drop()

    def drop(self) -> None:
        """Forget the open step, which will not be finished."""
        self.drop_phase()
        step, self._step, self.has_work = self._step, None, False
        if step is not None:
            step.drop()

    def count(self, batch: object) -> None:
        """Note a training batch's samples and, if it has `input_ids`, its tokens."""
        if (length := _length(batch, 0)) is not None:
            self._uncounted["train/samples"] += length
        if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), torch.Tensor):
            self._uncounted["train/tokens"] += ids.numel()

    def forget_batches(self) -> None:
        self._uncounted.clear()

    def record(self, values: Mapping[str, object]) -> None:
        """What the trainer logs."""
        for name, value in values.items():
            if isinstance(value, int | float | torch.Tensor) or hasattr(value, "item"):
                with contextlib.suppress(ValueError):  # the name is a counter's or a gauge's
                    self._declare(name)
                    mon.record_many({name: value})

    def publish(self, step: int) -> None:
        """Log all that was noted since the last call, under this step's number."""
        while self._uncounted:
            self._add(*self._uncounted.popitem())
        core_of(None).end_step(step)

    def _add(self, name: str, amount: int) -> None:
        if name in self._programs:
            return
        try:
            is_new = name not in self._declared
            if is_new and mon.counter(name).value != (self._counted.get(name) or 0):
                self._programs.add(name)
                return
            self._declare(name, is_counter=True)
            mon.counter(name).inc(amount)
        except ValueError:  # the program has a stat of another kind by that name
            self._programs.add(name)

    def _begin(self, name: str) -> _Block:
        context: contextlib.AbstractContextManager[Any]
        if name in self._programs:
            context = contextlib.nullcontext(_UNUSED)
        elif self._device is not None:
            context = device_timer(name, self._device)
        else:
            context = mon.timer(name)
        if name not in self._declared and name not in self._programs:
            self._declare(name)
        return _Block(name, context.__enter__(), context)

    def _end_phase(self) -> None:
        block, self._phase, self.phase = self._phase, None, None
        if block is not None:
            block.end()

    def _declare(self, name: str, is_counter: bool = False) -> None:
        if name not in self._declared:
            self._declared.add(name)
            with contextlib.suppress(ValueError):  # the program has chosen another window
                if is_counter:
                    core_of(None).declare(SeriesInfo(name, kind="counter", window_size="step"))
                else:
                    mon.get_stat(name, window_size="step")

    def _notice_programs_timers(self) -> None:
        running = Counter(each.timer for each in mon.in_flight())
        ours = [each for each in (self._phase, self._step) if each and each.timer is not _UNUSED]
        self._programs.update(running - Counter(each.name for each in ours))
        for block in ours:
            if block.name in self._programs:
                block.timer.cancel()


_UNUSED = mon.Bus().timer("unused")  # it stands in for a timer that is the program's


def _length(batch: object, depth: int) -> int | None:
    """That of its first tensor."""
    if isinstance(batch, torch.Tensor):
        return shape[0] if (shape := batch.shape) else None
    items = batch.values() if isinstance(batch, Mapping) else batch
    if depth < _SEARCH_DEPTH and isinstance(batch, Mapping | list | tuple):
        for item in cast(Any, items):
            if (length := _length(item, depth + 1)) is not None:
                return length
    return None
