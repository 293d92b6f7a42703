"""The timers of a trainer's callback, driven by hooks that mark where phases begin.

Invariant: at most one phase is running. A step's timer runs around the phases of one optimizer
step. It begins with the wait for data, before anyone knows that a batch will come, so a step that
has only waited may be dropped again.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

import msgspec
import torch

import asyncmon as mon
from asyncmon._torch.streams import is_timeable
from asyncmon.integrations._step_log import STEP, StepLog, add_sizes, before_trainers_step, sizes_of
from asyncmon.training import device_timer

F = TypeVar("F", bound=Callable[..., Any])
StepPhase = Literal["train/data", "train/forward", "train/backward", "train/optimizer"]
Pause = Literal["train/eval", "train/checkpoint"]

_LONGEST_EVAL = 20.0  # seconds; well under the watchdog's default for a stall
_UNUSED = mon.Bus().timer("unused")  # it stands in for a timer that is the program's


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
        self._log = StepLog()
        self._device = device if device is not None and is_timeable(device) else None

    def enter(self, phase: StepPhase | None) -> None:
        """End the running phase and begin this one, within a step. None is the step's own time."""
        if phase is not None and phase == self.phase:
            return
        if self._is_first_step:
            self._notice_programs_timers()
        self._end_phase()
        if self._step_timer is None:
            if self._is_first_step:
                for listener in before_trainers_step:
                    listener()
                self._log.begin()
            self._step_timer = self._begin(STEP)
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

    def cut_short(self, step: int, has_stepped: bool) -> None:
        """End all, after an error. A step with work counts, or its parts would exceed it."""
        if self.has_work:
            # With a number, an attempt's failed first step would replace the earlier attempts'.
            is_numbered = not self._is_first_step
            if not has_stepped:
                self._log.uncounted.clear()  # its batch was not trained on
            self.finish()
            if is_numbered:
                self.publish(step)  # or it would go with the next training's first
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
        add_sizes(self._log.uncounted, sizes_of(batch))

    def record(self, values: Mapping[str, object]) -> None:
        """Record the numbers among what the trainer logs."""
        self._log.record(values)

    def publish(self, step: int) -> None:
        """Log all that was noted since the last call, under this step's number."""
        self._log.publish(step)

    def _begin(self, name: str) -> _OpenTimer:
        context: contextlib.AbstractContextManager[Any]
        if name in self._log.programs_names:
            context = contextlib.nullcontext(_UNUSED)
        elif self._device is not None:
            context = device_timer(name, self._device)
        else:
            context = mon.timer(name)
        if name not in self._log.programs_names:
            self._log.declare(name)
        return _OpenTimer(name, context.__enter__(), context)

    def _end_phase(self) -> None:
        block = self._phase_timer
        self._phase_timer = None
        self.phase = None
        if block is not None:
            block.end()

    def _notice_programs_timers(self) -> None:
        """Give up the name of each timer that is running and that we did not begin."""
        ours = []
        for block in (self._phase_timer, self._step_timer):
            if block is not None and block.timer is not _UNUSED:
                ours.append(block)
        self._log.notice_running_timers(block.name for block in ours)
        for block in ours:
            if block.name in self._log.programs_names:
                block.timer.cancel()
