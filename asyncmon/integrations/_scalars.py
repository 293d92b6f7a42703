"""The numbers that a script gives to TensorBoard or to W&B, which go into its run as well.

They have the script's own steps, so they go through a bus of their own, and only to the run's log.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import Any

from asyncmon._bus import Bus, core_of
from asyncmon._events.event import Event
from asyncmon._events.names import LOGGER_LABEL, STAT_EVENT
from asyncmon._metrics.mappings import is_number
from asyncmon._runtime import native, patching
from asyncmon._runtime.checks import check_step
from asyncmon._runtime.frames import module_of
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.periodic import Periodic
from asyncmon._summary.numbers import as_float
from asyncmon._tracking import session

_TRAINERS = ("transformers", "lightning", "pytorch_lightning", "trl")
_HOLD_FOR = 0.5  # seconds
_CALLERS = 8  # frames in which to look for a trainer or one of our sinks
_MAX_DEPTH = 4  # of the dicts inside what is logged

_core = core_of(None)


class Scalars:
    """Holds those of one step until the next comes, the run ends or a moment has passed."""

    def __init__(self) -> None:
        self.has_trainer = False
        """Whether a trainer's callback records what that trainer logs."""
        self._bus = Bus()
        self._bus.configure(window_size="step")
        self._bus.register_event_handler(_add_to_log, match=STAT_EVENT)
        self._wandb_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._soon = Periodic(self._flush, lambda: _HOLD_FOR if self._held else None)
        self._forget()
        after_fork(Layer.FEATURES, self._forget)
        session.before_leaving.append(lambda is_cut_short: self._flush())

    def hook_tensorboard(self, module: ModuleType) -> None:
        self._after(module.SummaryWriter, "add_scalar", self._add_scalar)
        self._after(module.SummaryWriter, "add_scalars", self._add_scalars)

    def hook_wandb(self, module: ModuleType) -> None:
        self._after(module.Run, "log", self._wandb_log)

    def _forget(self) -> None:
        self._lock = native.RLock()
        self._step = 0
        self._held: list[tuple[str, str, float]] = []  # each with its name and its logger
        self._loggers: dict[str, str] = {}  # by name, the kind that had it first
        self._writers: dict[str, list[str]] = {}  # by name, the folders of those that have it

    def _after(self, owner: type, method: str, note: Callable[..., None]) -> None:
        def call(original: patching.Function, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with contextlib.suppress(Exception):  # what we cannot read stays the logger's alone
                if not self._is_recorded_anyway(sys._getframe(2)):
                    note(*args, **kwargs)
            return result

        patching.wrap(owner, method, call)

    def _is_recorded_anyway(self, frame: FrameType | None) -> bool:
        for _ in range(_CALLERS):
            if frame is None:
                break
            module = module_of(frame)
            is_trainers = self.has_trainer and module.partition(".")[0] in _TRAINERS
            if is_trainers or module.startswith("asyncmon.sinks"):
                return True
            frame = frame.f_back
        return False

    def _add_scalar(
        self, writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any
    ) -> None:
        folders = self._writers.setdefault(tag, [])
        folder = str(getattr(writer, "log_dir", None) or getattr(writer, "logdir", None))
        if folder not in folders:
            folders.append(folder)
        # As when one writer has the training's loss, and another the validation's.
        number = folders.index(folder) + 1
        self._hold("tensorboard", {tag: scalar_value}, global_step, number)

    def _add_scalars(
        self,
        writer: Any,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        *_: Any,
        **__: Any,
    ) -> None:
        self._hold("tensorboard", {main_tag: tag_scalar_dict}, global_step)

    def _wandb_log(
        self, run: Any, data: Mapping[str, Any], step: Any = None, commit: Any = None, **_: Any
    ) -> None:
        """It counts as wandb does, since asking the run would wait for wandb's own process."""
        own = self._wandb_steps.get(run)
        if own is None:
            own = getattr(run, "starting_step", 0)
        if step is not None:
            own = max(own, step)
        ends_step = step is None if commit is None else commit
        self._wandb_steps[run] = own + bool(ends_step)
        self._hold("wandb", data, own if step is None else step)

    def _hold(self, kind: str, values: Mapping[str, Any], step: Any, number: int = 1) -> None:
        logger = kind if number == 1 else f"{kind} {number}"
        step = (_core.steps.latest or 0) if step is None else check_step(int(step))
        with self._lock:
            if step != self._step:
                self._flush()
                self._step = step
            for name, value in _flattened(values):
                if self._loggers.setdefault(name, kind) == kind:  # some scripts give both the same
                    self._held.append((name, logger, value))
            self._soon.start()

    def _flush(self) -> None:
        with self._lock:
            held = self._held
            self._held = []
            for name, logger, value in held:
                if not _core.has_stat(name):  # else the script records it itself
                    with contextlib.suppress(ValueError):
                        self._bus.record(name, value, labels={LOGGER_LABEL: logger})
            if held:
                core_of(self._bus).rank = _core.rank
                self._bus.step(self._step)


def _flattened(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> list[Any]:
    """Each name and number. The logger has read those that were on a device, so we do too."""
    found: list[Any] = []
    for key, value in values.items():
        if is_number(value):
            found.append((f"{prefix}{key}", as_float(value)))
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            found += _flattened(value, f"{prefix}{key}/", depth + 1)
    return found


def _add_to_log(event: Event) -> None:
    if (present := session.current()) is not None:
        present.add_to_log(event)
