"""The timers and counters of a training loop, driven by hooks that mark where phases begin.

Invariant: at most one phase is running. A step's timer runs around the phases of one optimizer
step. It begins with the wait for data, before anyone knows that a batch will come, so a step that
has only waited may be dropped again.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

import msgspec
import torch

import asyncmon as mon
from asyncmon._bus import core_of
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._runtime.warn import warn
from asyncmon.training import device_timer

F = TypeVar("F", bound=Callable[..., Any])
StepPhase = Literal["train/data", "train/forward", "train/backward", "train/optimizer"]
Pause = Literal["train/eval", "train/checkpoint"]

_STEP = "train/step"
_LONGEST_EVAL = 20.0  # seconds; well under the watchdog's default for a stall
_SEARCH_DEPTH = 4  # how deep in a batch a tensor is looked for
_UNUSED = mon.Bus().timer("unused")  # it stands in for a timer that is the program's

_core = core_of(None)


def harmless(hook: F) -> F:
    """Keep a method's failures from the training, and warn of the first."""
    has_failed = False

    @functools.wraps(hook)
    def call(*args: Any, **kwargs: Any) -> None:
        nonlocal has_failed
        try:
            hook(*args, **kwargs)
        except Exception as error:
            if not has_failed:
                has_failed = True
                warn(f"{hook.__qualname__} failed, so timings may be missing", error)

    return cast(F, call)


def uncompiled(hook: F) -> F:
    """Keep `torch.compile` out of a hook that a compiled model calls."""
    return cast(F, torch.compiler.disable(hook))


class _OpenTimer(msgspec.Struct):
    """A timed block that one hook begins and another ends."""

    name: str
    timer: mon.Timer
    context: contextlib.AbstractContextManager[Any]

    def end(self) -> None:
        self.context.__exit__(None, None, None)

    def drop(self) -> None:
        self.timer.cancel()
        self.end()


class StepTimers:
    """Times steps and their phases, and counts their samples and tokens.

    It leaves alone each timer and counter that the program turns out to use itself.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.phase: str | None = None
        """The phase or pause that is running."""
        self.has_work = False
        """Whether the open step has done more than wait for data."""
        self._step_timer: _OpenTimer | None = None
        self._phase_timer: _OpenTimer | None = None
        self._is_first_step = True
        self._programs_names: set[str] = set()  # which are not for us to use
        self._declared: set[str] = set()
        self._uncounted: Counter[str] = Counter()  # what `publish` will add to each counter
        self._counts_at_start = {
            series.name: series.value for series in mon.collect() if series.kind == "counter"
        }
        self._device: torch.device | None = None
        self.use_device(device)

    def use_device(self, device: torch.device | None) -> None:
        """Time the work on this device too, unless that would wait for it, as on MPS."""
        can_be_timed = device is not None and device.type in ("cuda", "xpu")
        self._device = device if can_be_timed else None

    def enter(self, phase: StepPhase | None) -> None:
        """End the running phase and begin this one, within a step. None is the step's own time."""
        if phase is not None and phase == self.phase:
            return
        if self._is_first_step:
            self._notice_programs_timers()
        self._end_phase()
        if self._step_timer is None:
            self._step_timer = self._begin(_STEP)
        if phase is None:
            return
        self._phase_timer = self._begin(phase)
        self.phase = phase
        if phase != "train/data":
            self.has_work = True

    def finish(self) -> None:
        """End the step, as the optimizer has stepped."""
        self._end_phase()
        step = self._step_timer
        self._step_timer = None
        self.has_work = False
        self._is_first_step = False
        if step is not None:
            step.end()

    def cut_short(self) -> None:
        """End all, after an error. A step with work counts, or its parts would exceed it."""
        if self.has_work:
            self.finish()
        self.idle()

    def pause(self, name: Pause) -> None:
        """Begin an evaluation or a checkpoint. Amid gradient accumulation, the step goes on."""
        block = self._phase_timer
        if block is not None and block.name == name:
            # In pieces, or the watchdog would take a long evaluation for a stall.
            if name != "train/eval" or block.timer.elapsed < _LONGEST_EVAL:
                return
            self._end_phase()
        self.idle()
        self._notice_programs_timers()
        self._phase_timer = self._begin(name)
        self.phase = name

    def idle(self) -> None:
        """End what is running. A wait for data that never came is not recorded."""
        if self.phase == "train/data":
            self.drop_phase()
        self._end_phase()
        if not self.has_work:
            self.drop()

    def drop_phase(self) -> None:
        """End the running phase, and record nothing of it."""
        block = self._phase_timer
        self._phase_timer = None
        self.phase = None
        if block is not None:
            block.drop()

    def drop(self) -> None:
        """Forget the open step, which will not be finished."""
        self.drop_phase()
        step = self._step_timer
        self._step_timer = None
        self.has_work = False
        if step is not None:
            step.drop()

    def count(self, batch: object) -> None:
        """Note a training batch's samples and, if it has `input_ids`, its tokens."""
        length = _length(batch, depth=0)
        if length is not None:
            self._uncounted["train/samples"] += length
        if isinstance(batch, Mapping):
            token_ids = batch.get("input_ids")
            if isinstance(token_ids, torch.Tensor):
                self._uncounted["train/tokens"] += token_ids.numel()

    def forget_batches(self) -> None:
        self._uncounted.clear()

    def record(self, values: Mapping[str, object]) -> None:
        """Record the numbers among what the trainer logs."""
        for name, value in values.items():
            if isinstance(value, int | float | torch.Tensor) or hasattr(value, "item"):
                with contextlib.suppress(ValueError):  # the name is a counter's or a gauge's
                    self._declare(name)
                    mon.record_many({name: value})

    def publish(self, step: int) -> None:
        """Log all that was noted since the last call, under this step's number."""
        while self._uncounted:
            name, amount = self._uncounted.popitem()
            self._add(name, amount)
        _core.end_step(step)

    def _add(self, name: str, amount: int) -> None:
        if name in self._programs_names:
            return
        try:
            if name not in self._declared:
                at_start = self._counts_at_start.get(name) or 0
                if mon.counter(name).value != at_start:  # so the program has added to it
                    self._programs_names.add(name)
                    return
            self._declare(name, is_counter=True)
            mon.counter(name).inc(amount)
        except ValueError:  # the program has a stat of another kind by that name
            self._programs_names.add(name)

    def _begin(self, name: str) -> _OpenTimer:
        context: contextlib.AbstractContextManager[Any]
        if name in self._programs_names:
            context = contextlib.nullcontext(_UNUSED)
        elif self._device is not None:
            context = device_timer(name, self._device)
        else:
            context = mon.timer(name)
        if name not in self._declared and name not in self._programs_names:
            self._declare(name)
        return _OpenTimer(name, context.__enter__(), context)

    def _end_phase(self) -> None:
        block = self._phase_timer
        self._phase_timer = None
        self.phase = None
        if block is not None:
            block.end()

    def _declare(self, name: str, is_counter: bool = False) -> None:
        """Give this stat a window for each step."""
        if name in self._declared:
            return
        self._declared.add(name)
        with contextlib.suppress(ValueError):  # the program has chosen another window
            if is_counter:
                _core.declare(SeriesInfo(name, kind="counter", window_size="step"))
            else:
                mon.get_stat(name, window_size="step")

    def _notice_programs_timers(self) -> None:
        """Give up the name of each timer that is running and that we did not begin."""
        ours = []
        for block in (self._phase_timer, self._step_timer):
            if block is not None and block.timer is not _UNUSED:
                ours.append(block)
        running = Counter(flight.timer for flight in mon.in_flight())
        programs = running - Counter(block.name for block in ours)
        self._programs_names.update(programs)
        for block in ours:
            if block.name in self._programs_names:
                block.timer.cancel()


def _length(batch: object, depth: int) -> int | None:
    """The length of the batch's first tensor."""
    if isinstance(batch, torch.Tensor):
        shape = batch.shape
        return shape[0] if shape else None
    if depth >= _SEARCH_DEPTH or not isinstance(batch, Mapping | list | tuple):
        return None
    items = batch.values() if isinstance(batch, Mapping) else batch
    for item in items:
        length = _length(item, depth + 1)
        if length is not None:
            return length
    return None
