"""Where a plain torch loop is observed.

Nothing is timed until the script makes an optimizer or calls `backward`, as a program that only
runs a model has no steps. Only the thread that trains counts, so one that prefetches batches does
not. Another thread takes over by a backward pass or an update.
"""

import functools
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from _asyncmon_hook.imports import after_import
from asyncmon._bus import core_of
from asyncmon._events.names import TRAINING_END
from asyncmon._runtime import native
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._torch import calls
from asyncmon._torch.streams import is_capturing, is_timeable
from asyncmon._tracking import session
from asyncmon.integrations._step_log import BACKWARD, FORWARD, OPTIMIZER, harmless
from asyncmon.integrations._torch_loop.checkpoints import Checkpoints
from asyncmon.integrations._torch_loop.loop import PlainLoop
from asyncmon.integrations._torch_loop.observing import (
    Args,
    End,
    Kwargs,
    hide_from_compiler,
    observe,
)
from asyncmon.integrations._torch_loop.optimizers import Optimizers, has_gradients, parameters
from asyncmon.integrations._torch_loop.resuming import Resuming
from asyncmon.integrations._torch_loop.turns import BY_HAND, UNKNOWN

_core = core_of(None)


class TorchHooks:
    """Patches torch, and tells a `PlainLoop` what the script does."""

    has_updated_unseen = False  # all that a compiled optimizer can report

    def __init__(self) -> None:
        self._is_stopped = False
        self._optimizers = Optimizers()
        self._datasets: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # those that hold an update
        self._checkpoints = Checkpoints(lambda: self._loop, lambda: self._observed(FORWARD))
        self._forget()

        observe(torch.nn.Module, "__call__", self._module)
        observe(torch.autograd, calls.RUN_BACKWARD, self._backward)
        observe(DataLoader, "__iter__", self._loader)
        observe(calls.loaders_iterator(), "__next__", self._fetch)
        observe(torch.amp.GradScaler, "step", self._scaled_step)
        for name in ("__init__", "__setstate__"):
            observe(torch.optim.Optimizer, name, self._new_optimizer)
        for graph in calls.graph_classes():
            self.observe_graphs(graph)
        self._handles: list[Any] = []
        self.resume()
        after_import("torch._dynamo", self._hide_from_compiler)
        after_fork(Layer.FEATURES, self._forget)
        session.before_leaving.append(self._close)

    def observe_graphs(self, graph_class: type) -> None:
        observe(graph_class, "capture_end", self._capture)
        observe(graph_class, "replay", self._replay)

    @harmless
    def stop(self) -> None:
        """Stop until `resume`, as a trainer's callback takes over."""
        self._close_loop(is_cut_short=False)
        self._is_stopped = True
        self._follows_trainer = True
        while self._handles:
            self._handles.pop().remove()

    def resume(self) -> None:
        self._is_stopped = False
        self._handles = self._handles or [
            register_optimizer_step_pre_hook(self._before_optimizer),
            register_optimizer_step_post_hook(self._after_optimizer),
        ]

    def _forget(self) -> None:
        self._loop: PlainLoop | None = None
        self._thread = 0  # the one that trains
        self._checkpoints.resuming = Resuming()
        self._follows_trainer = False  # whose steps the loop's come after
        self._has_seen_work = False
        self._is_in_module = False  # whose own calls of modules do not count
        # The id of the frame of the optimizer's step that is running. The frame itself would keep
        # all of the script's locals alive, should that step raise.
        self._stepping: int | None = None
        self._has_missed_thread = False
        self._updated_in_backward: int | None = None  # by this optimizer
        self._is_capturing_update = False
        self._awaits_replay = False  # an update was captured, and no replay has been seen
        TorchHooks.has_updated_unseen = False
        _core.steps.offer_to_program()

    @harmless
    def _close(self, is_cut_short: bool) -> None:
        """End with the run. The script may begin another, with the same optimizer."""
        was_observing = self._loop is not None
        thread = self._thread
        self._close_loop(is_cut_short)
        self._tell_of_unseen()
        self._forget()
        if was_observing:
            self._loop = PlainLoop()
            self._thread = thread

    def _close_loop(self, is_cut_short: bool) -> None:
        loop = self._loop
        if loop is None:
            return
        self._catch_up(loop)
        self._loop = None
        loop.close(is_cut_short)
        if loop.turns.has_begun:
            self._checkpoints.resuming.note_end(loop.turns.count)

    def _tell_of_unseen(self) -> None:
        present = session.current()
        has_no_steps = self._has_seen_work and _core.steps.latest is None
        unseen = "all" if has_no_steps else None
        if self._has_missed_thread:
            unseen = "threads"
        if self._awaits_replay:
            unseen = "graph"
        if present is not None and present.has_begun() and unseen:
            present.add_to_log(_core.own_event(TRAINING_END, {"unseen": unseen}))

    @harmless
    def _hide_from_compiler(self, module: object) -> None:
        # All that are `harmless` share their code. The last two are traced within a step too.
        hide_from_compiler(self._close, self._module, self._before_optimizer, self._after_optimizer)

    # Whose calls count

    def _observed(self, *inside: str) -> PlainLoop | None:
        """The loop, if this thread trains, and is in no call but of these phases."""
        loop = self._loop
        if loop is None or native.get_ident() != self._thread:
            return None
        if self._stepping is not None:
            self._notice_failed_step(sys._getframe())
        is_nested = loop.running and loop.running[-1] not in inside
        if is_nested or torch.compiler.is_compiling() or is_capturing():
            return None
        loop.has_one_optimizer = len(self._optimizers) == 1
        self._catch_up(loop)
        return loop

    def _take_over(self) -> None:
        """Make this thread the one that trains, unless another is in the middle of a call."""
        if self._loop is None and not self._is_stopped:
            self._loop = PlainLoop()
            if self._follows_trainer and _core.steps.latest is not None:
                self._loop.turns.resume_at(_core.steps.latest + 1)
        if self._loop is not None and not self._loop.running:
            self._thread = native.get_ident()

    def _catch_up(self, loop: PlainLoop) -> None:
        if TorchHooks.has_updated_unseen:
            TorchHooks.has_updated_unseen = False
            if loop.has_gradients or loop.has_batch():  # else nothing tells how many there were
                loop.update(UNKNOWN)

    # Modules and the backward pass

    def _module(self, args: Args, kwargs: Kwargs) -> End | None:
        """It runs for each layer of a model, so it must be quick."""
        if self._is_in_module:
            return None
        self._has_seen_work = True
        return None if self._loop is None else self._forward(args[0])

    @harmless
    def _forward(self, module: torch.nn.Module) -> End | None:
        loop = self._observed(OPTIMIZER)
        if loop is None:
            return None
        loop.forward_begins(self._optimizers.use_of(module))
        self._is_in_module = True
        return functools.partial(self._forward_ends, loop)

    @harmless
    def _forward_ends(self, loop: PlainLoop, result: object, error: BaseException | None) -> None:
        self._is_in_module = False
        if loop is self._loop:
            loop.call_ends(error)

    @harmless
    def _backward(self, args: Args, kwargs: Kwargs) -> End | None:
        call = calls.Backward.of(args, kwargs)
        if call.is_traced:
            return None
        self._has_seen_work = True
        is_training = call.accumulates or not call.creates_graph  # else it is part of a loss
        if is_training:
            self._take_over()
        loop = self._observed(FORWARD, OPTIMIZER) if is_training else self._observed(OPTIMIZER)
        if loop is None:
            return None
        if isinstance(call.output, torch.Tensor):
            loop.stopwatch.use_device(call.output.device)
        if call.accumulates:
            loop.backward_begins(_objective(call.output))
        else:
            loop.gradient_begins()
        # With no optimizer, the script updates its weights by hand.
        self._updated_in_backward = BY_HAND if is_training and not self._optimizers else None
        return functools.partial(self._backward_ends, loop)

    @harmless
    def _backward_ends(self, loop: PlainLoop, result: object, error: BaseException | None) -> None:
        if loop is self._loop:
            loop.call_ends(error, None if error else self._updated_in_backward)

    # Optimizers

    @harmless
    def _new_optimizer(self, args: Args, kwargs: Kwargs) -> End:
        return functools.partial(self._optimizer_is_made, args[0])

    @harmless
    def _optimizer_is_made(self, optimizer: Any, result: object, error: object) -> None:
        if error is not None or not self._optimizers.add(optimizer):
            return
        if self._loop is None:
            self._take_over()
        if loop := self._observed():
            loop.turns.end()
            for parameter in parameters(optimizer)[:1]:
                loop.stopwatch.use_device(parameter.device)

    def _before_optimizer(self, optimizer: object, args: Args, kwargs: Kwargs) -> None:
        if torch.compiler.is_compiling():
            # The compiler replays this assignment after the graph, and needs no break for it.
            TorchHooks.has_updated_unseen = True
        else:
            self._step_begins(optimizer, len(args) > 1 or bool(kwargs), sys._getframe(1))

    def _after_optimizer(self, optimizer: object, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            TorchHooks.has_updated_unseen = True
        elif id(sys._getframe(1)) == self._stepping:
            self._step_ends(id(optimizer))

    @harmless
    def _step_begins(self, optimizer: Any, has_closure: bool, frame: FrameType) -> None:
        self._notice_failed_step(frame.f_back)
        if self._begin_update(optimizer, has_closure) is not None:
            self._stepping = id(frame)

    def _notice_failed_step(self, innermost: FrameType | None) -> None:
        """torch tells no hook if a step raises. Then its frame is not among the callers."""
        if self._stepping is None or self._loop is None or native.get_ident() != self._thread:
            return
        caller = innermost
        while caller is not None and not _is_step(caller, self._stepping):
            caller = caller.f_back
        if caller is None:
            self._stepping = None
            self._loop.call_is_lost()

    @harmless
    def _step_ends(self, by: int) -> None:
        self._stepping = None
        if self._loop is not None:
            self._loop.call_ends(None, by)

    @harmless
    def _scaled_step(self, args: Args, kwargs: Kwargs) -> End | None:
        """It is a turn of the loop even if the scaler skips the optimizer."""
        optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]
        loop = self._begin_update(optimizer)
        if loop is None:
            return None
        return functools.partial(self._scaled_step_ends, loop, id(optimizer))

    @harmless
    def _scaled_step_ends(self, loop: PlainLoop, by: int, result: object, error: Any) -> None:
        if loop is self._loop:
            loop.call_ends(error, None if error else by)

    def _begin_update(self, optimizer: Any, has_closure: bool = False) -> PlainLoop | None:
        """Return the loop, if this call is to be timed."""
        if is_capturing():
            self._is_capturing_update = True
            self._awaits_replay = True
            return None
        self._take_over()
        loop = self._loop
        if loop is None:
            return None
        if loop.running[-1:] == [BACKWARD]:  # from a hook on a gradient, maybe on another thread
            self._updated_in_backward = self._updated_in_backward or id(optimizer)
            return None
        if not (
            loop.turns.has_begun or self._has_seen_work or has_closure or has_gradients(optimizer)
        ):
            return None  # such a call only sets a scheduler or a state up
        if self._observed(FORWARD) is None:
            self._has_missed_thread |= native.get_ident() != self._thread
            return None
        loop.optimizer_begins()
        return loop

    @harmless
    def _capture(self, args: Args, kwargs: Kwargs) -> None:
        if self._is_capturing_update:
            self._is_capturing_update = False
            self._graphs.add(args[0])

    @harmless
    def _replay(self, args: Args, kwargs: Kwargs) -> End | None:
        return self._replay_ends if args[0] in self._graphs else None

    @harmless
    def _replay_ends(self, result: object, error: BaseException | None) -> None:
        self._take_over()
        if error is None and (loop := self._observed()):
            self._awaits_replay = False
            loop.replay_ends(UNKNOWN)

    # Loaders

    @harmless
    def _loader(self, args: Args, kwargs: Kwargs) -> End:
        dataset = id(args[0].dataset)
        if loop := self._observed(FORWARD, OPTIMIZER):
            loop.loader_begins(dataset)
        return functools.partial(self._loader_has_begun, loop, dataset)

    @harmless
    def _loader_has_begun(
        self, loop: PlainLoop | None, dataset: int, iterator: object, error: BaseException | None
    ) -> None:
        if loop is not None and loop is self._loop:
            loop.loader_has_begun(error)
        if isinstance(iterator, calls.loaders_iterator()):
            self._datasets[iterator] = dataset

    @harmless
    def _fetch(self, args: Args, kwargs: Kwargs) -> End | None:
        self._has_seen_work = True
        loop = self._observed(FORWARD, OPTIMIZER)
        if loop is None:
            return None
        iterator = args[0]
        dataset = self._datasets.get(iterator) or id(iterator)
        loop.fetch_begins(dataset)
        return functools.partial(self._fetch_ends, loop, iterator, dataset)

    @harmless
    def _fetch_ends(
        self, loop: PlainLoop, iterator: object, dataset: int, batch: object, error: Any
    ) -> None:
        if loop is not self._loop:
            return
        if error is None:
            loop.fetch_ends(iterator, dataset, batch)
        else:
            loop.fetch_fails(iterator, error)


def _objective(output: object) -> float | torch.Tensor | None:
    """The value now, or a copy to read later. None where reading it would wait for its device."""
    if not isinstance(output, torch.Tensor) or output.numel() != 1 or output.is_complex():
        return None
    if hasattr(output, "placements"):  # a DTensor, of which this rank may have only a part
        return None
    if output.is_cpu:
        return float(output.item())
    return output.detach().clone() if is_timeable(output.device) else None


def _is_step(frame: FrameType, wanted_id: int) -> bool:
    """Another frame may have got that id since."""
    return id(frame) == wanted_id and frame.f_globals.get("__name__") == "torch.optim.optimizer"
