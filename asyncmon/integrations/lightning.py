"""A callback for Lightning's `Trainer`, imported as `lightning` or as `pytorch_lightning`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_installed = [module for name, module in _PACKAGES.items() if importlib.util.find_spec(name)]
if not _installed:
    raise ImportError("lightning is missing; install asyncmon's 'lightning' extra")

from asyncmon.integrations._lightning import LightningHooks  # noqa: E402 (after the check above)

__all__ = ["AsyncmonCallback"]

if TYPE_CHECKING:
    _Callback = object
else:  # each package's Trainer takes only its own class of callback
    _bases = tuple(importlib.import_module(module).Callback for module in _installed)
    _Callback = type("_Callback", _bases, {})


class AsyncmonCallback(LightningHooks, _Callback):
    """Times a `Trainer`'s steps, and records what it logs. Pass it in `callbacks`, inside `track`.

    The timers are `train/step`, for each optimizer step, and inside it `train/data`,
    `train/forward`, `train/backward` and `train/optimizer`; `train/eval` and `train/checkpoint`.
    The counters are `train/samples` and `train/tokens`. Steps are numbered as Lightning's loggers
    number them, from 0. It never waits for a GPU, and never raises.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a spawned rank gets a copy of the Trainer
