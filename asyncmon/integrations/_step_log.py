"""What the trainers' callbacks and the plain loop log with each step, besides its timers."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch

from asyncmon._bus import core_of, default_bus
from asyncmon._events.names import CPU_WAIT_STAT
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._probes.resources.waiting import CoreWait
from asyncmon._runtime.warn import warn

F = TypeVar("F", bound=Callable[..., Any])

STEP = "train/step"
DATA = "train/data"
FORWARD = "train/forward"
BACKWARD = "train/backward"
OPTIMIZER = "train/optimizer"
EVAL = "train/eval"
CHECKPOINT = "train/checkpoint"
OBJECTIVE = "train/objective"
SAMPLES = "train/samples"
TOKENS = "train/tokens"

_NAMES = (STEP, DATA, FORWARD, BACKWARD, OPTIMIZER, EVAL, CHECKPOINT, OBJECTIVE, SAMPLES, TOKENS)
_SEARCH_DEPTH = 4  # how deep in a batch a tensor is looked for
_NOTABLE_WAIT = 0.02  # of the time

# For `asyncmon run`, whose plain loop gives way when a trainer's callback begins its first step.
before_trainers_step: list[Callable[[], None]] = []

_core = core_of(None)


def harmless(hook: F) -> F:
    """Keep a method's failures from the training, and warn of the first. It then returns None."""
    has_failed = False

    @functools.wraps(hook)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_failed
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            if not has_failed:
                has_failed = True
                warn(f"{hook.__qualname__} failed, so timings may be missing", error)
            return None

    return cast(F, call)


class StepLog:
    """Gives stats a window for each step, counts batches, and ends the steps.

    It leaves alone each timer and counter that the program turns out to use itself.
    """

    def __init__(self) -> None:
        self.programs_names: set[str] = set()
        """Those that are not for us to use."""
        self.uncounted: dict[str, int] = {}
        """What `publish` will add to each counter."""
        self._declared: set[str] = set()
        self._recorded: set[str] = set()
        self._expected = {name: _core.sample_count(name) for name in _NAMES}
        self._core_wait = CoreWait()
        self._published_at = time.monotonic()

    def begin(self) -> None:
        """The first step begins now."""
        _core.begin_steps()
        self._core_wait.take()
        self._published_at = time.monotonic()

    def declare(self, name: str, is_counter: bool = False, unit: str | None = None) -> None:
        """Give this stat a window for each step."""
        if name in self._declared:
            return
        self._declared.add(name)
        with contextlib.suppress(ValueError):  # the program has chosen another window
            if is_counter:
                _core.declare(SeriesInfo(name, kind="counter", unit=unit, window_size="step"))
            else:
                default_bus.get_stat(name, window_size="step")

    def notice_running_timers(self, ours: Iterable[str]) -> None:
        """Give up the name of each timer that is running, but for these."""
        running = Counter(flight.name for flight in _core.in_flight())
        self.programs_names.update(running - Counter(ours))

    def notice_recorded(self, names: Iterable[str]) -> None:
        """Give up those of these names that have got samples, before we have recorded any."""
        for name in names:
            expected = self._expected.pop(name, None)
            if expected is not None and _core.sample_count(name) != expected:
                self.programs_names.add(name)

    def record(self, values: Mapping[str, object]) -> None:
        """Record the numbers among these."""
        for name, value in values.items():
            if isinstance(value, int | float | torch.Tensor) or hasattr(value, "item"):
                with contextlib.suppress(ValueError):  # the name is a counter's or a gauge's
                    self.declare(name)
                    default_bus.record_many({name: value})
                    self._recorded.add(name)

    def record_number(self, name: str, value: float | torch.Tensor) -> None:
        """`record`, with less work, for what is known to be one number."""
        if name in self._recorded:
            default_bus.record(name, value)
        else:
            self.record({name: value})

    def publish(self, step: int) -> None:
        """Log all that was noted since the last call, under this step's number."""
        while self.uncounted:
            name, amount = self.uncounted.popitem()
            self._add(name, amount)
        self._note_wait_for_core()
        _core.end_step(step)

    def _add(self, name: str, amount: int) -> None:
        self.notice_recorded([name])
        if name in self.programs_names:
            return
        try:
            self.declare(name, is_counter=True)
            default_bus.counter(name).inc(amount)
        except ValueError:  # the program has a stat of another kind by that name
            self.programs_names.add(name)

    def _note_wait_for_core(self) -> None:
        """So that a report does not blame the code for a busy machine."""
        now = time.monotonic()
        waited = self._core_wait.take()
        if waited > _NOTABLE_WAIT * (now - self._published_at):
            self.declare(CPU_WAIT_STAT, is_counter=True, unit="s")
            default_bus.counter(CPU_WAIT_STAT).inc(waited)
        self._published_at = now


def sizes_of(batch: object) -> dict[str, int]:
    """A batch's samples and, if it has `input_ids`, its tokens, by the name of their counter."""
    sizes = {}
    first = first_tensor(batch)
    if first is not None:
        sizes[SAMPLES] = first.shape[0]
    if first is not batch and isinstance(batch, Mapping):
        token_ids = batch.get("input_ids")
        if isinstance(token_ids, torch.Tensor):
            sizes[TOKENS] = token_ids.numel()
    return sizes


def add_sizes(total: dict[str, int], sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        total[name] = total.get(name, 0) + size


def first_tensor(batch: object, depth: int = 0) -> torch.Tensor | None:
    """The first that has a length."""
    if isinstance(batch, torch.Tensor):
        return batch if batch.ndim and not batch.is_nested else None
    if depth >= _SEARCH_DEPTH or not isinstance(batch, Mapping | list | tuple):
        return None
    items = batch.values() if isinstance(batch, Mapping) else batch
    for item in items:
        found = first_tensor(item, depth + 1)
        if found is not None:
            return found
    return None
