"""Where a plain torch loop is observed: optimizers, `backward`, loaders, and a module's call.

Nothing is observed until the script makes an optimizer, as a program that only runs a model has
no steps. Only the thread that trains counts, so one that prefetches batches does not.
"""

import threading
import weakref
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import dataloader

from asyncmon._bus import core_of
from asyncmon._runtime import patching
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.untraced import untraced
from asyncmon._tracking.session import before_leaving
from asyncmon.integrations._steps import harmless
from asyncmon.integrations._torch_loop.loop import PlainLoop


class TorchHooks:
    """Patches torch, and tells a `PlainLoop` what the script does."""

    def __init__(self) -> None:
        self._loop: PlainLoop | None = None
        self._thread: int | None = None  # the one that trains
        self._is_stopped = False
        self._is_inside = False  # a backward pass or a fetch, whose own calls do not count
        self._compiles = False  # whether the script has called `torch.compile`
        self._forward_hook: Any = None
        self._optimizer_hooks: list[Any] = []
        # The id of the dataset that each loader's iterator draws from.
        self._datasets: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

        _wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        _wrap(torch.autograd, "backward", self._backward)
        self._wrapper = torch.autograd.backward
        _wrap(torch, "compile", self._compile)
        _wrap(dataloader.DataLoader, "__iter__", self._iter)
        _wrap(vars(dataloader)["_BaseDataLoaderIter"], "__next__", self._next)
        after_fork(Layer.FEATURES, self._forget)
        before_leaving.append(self._restart)

    @harmless
    def stop(self) -> None:
        """Stop for good, as a trainer's callback takes over."""
        self._restart(is_cut_short=False)
        self._forget()

    @harmless
    def _restart(self, is_cut_short: bool) -> None:
        if self._loop is not None:
            self._loop = self._loop.close(is_cut_short)
        core_of(None).steps.offer_to_program()  # for the next run

    def _forget(self) -> None:
        self._is_stopped = True
        self._loop = None
        self._thread = None
        self._watch_forward(False)
        while self._optimizer_hooks:
            self._optimizer_hooks.pop().remove()

    def _observed(self) -> PlainLoop | None:
        """The loop, if this call is one of its own."""
        is_ours = not self._is_inside and threading.get_ident() == self._thread
        return self._loop if is_ours else None

    def _make_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._start(optimizer)

    @harmless
    def _start(self, optimizer: Any) -> None:
        if self._is_stopped:
            return
        if self._loop is None:
            self._hide_from_compiler()
            self._thread = threading.get_ident()
            self._loop = PlainLoop(self._watch_forward)
            self._optimizer_hooks = [
                register_optimizer_step_pre_hook(self._before_optimizer),
                register_optimizer_step_post_hook(self._after_optimizer),
            ]
        self._loop.optimizer_made(optimizer.param_groups[0]["params"])

    def _hide_from_compiler(self) -> None:
        """Keep our hooks uncompiled. This waits for an optimizer, which imports the compiler."""
        from asyncmon._torch.compiler import run_eagerly

        # All wrappers share their code. The hooks are still traced within an optimizer's step.
        for function in (self._wrapper, self._before_optimizer, self._after_optimizer):
            run_eagerly(function.__code__)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._watch_forward(False)
        self._compiles = True
        return original(*args, **kwargs)

    def _watch_forward(self, wanted: bool) -> bool:
        """Add or remove the hook on modules. Returns whether their next call will be reported.

        A global hook slows every module, so it is there only until the first is called. It is
        never there beside `torch.compile`, which would warn of it and trace it.
        """
        if wanted and not self._compiles:
            if self._forward_hook is None:
                self._forward_hook = register_module_forward_pre_hook(self._before_forward)
        elif self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None
        return self._forward_hook is not None

    def _before_forward(self, module: torch.nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        if loop := self._observed():
            loop.forward(module.training and torch.is_grad_enabled())

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        loop = self._loop
        if loop is None or self._is_inside:  # a checkpointed layer calls it again
            return original(*args, **kwargs)
        self._thread = threading.get_ident()
        loop.backward_begins()
        try:
            self._is_inside = True
            return original(*args, **kwargs)
        finally:
            self._is_inside = False
            loop.backward_ends()

    def _before_optimizer(self, optimizer: object, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            # The compiler replays this assignment after the graph, and needs no break for it.
            PlainLoop.has_stepped_unseen = True
        elif loop := self._observed():
            loop.optimizer_begins(optimizer)

    def _after_optimizer(self, optimizer: object, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            PlainLoop.has_stepped_unseen = True
        elif loop := self._observed():
            loop.optimizer_ends()

    def _iter(self, original: Any, loader: Any) -> Any:
        dataset = id(loader.dataset)
        if loop := self._observed():  # starting the workers is a wait for data too
            loop.fetch_begins(dataset)
        iterator = original(loader)
        self._datasets[iterator] = dataset
        return iterator

    def _next(self, original: Any, iterator: Any) -> Any:
        loop = self._observed()
        if loop is None:
            return original(iterator)
        loop.fetch_begins(self._datasets.get(iterator))
        try:
            self._is_inside = True  # a dataset may call modules, and other loaders
            batch = original(iterator)
        except BaseException:
            loop.loader_ends()
            raise
        finally:
            self._is_inside = False
        loop.fetch_ends(iterator, batch)
        return batch


def _wrap(owner: object, name: str, around: patching.Function) -> None:
    """`patching.wrap`, with a wrapper of its own for `torch.compile` to leave alone."""

    def make_wrapper(original: patching.Function) -> patching.Function:
        @untraced
        def call(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        return call

    patching.replace(owner, name, make_wrapper)
