"""Sharing a Weights & Biases run's rows with the script that owns it.

A run has one open row, and a counter that numbers it and never goes back. wandb discards a call
whose `step=` is behind the counter. So sinks add their columns to the open row, and begin another
only where a value would be overwritten. If the counter gets ahead of the script even so, the
script's call goes to the open row too, and a column keeps its step.

Invariant: every call of the run's `log`, a sink's or the script's, passes through `Rows._log`
under the lock, so once wandb has been asked for its counter, `_number` keeps up with it.
"""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from asyncmon._runtime import native, patching
from asyncmon._runtime.atomic import OrderedWeakSet
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon.sinks._exit import Feeders, end_with

WandbRow = Mapping[str, Any]

SCRIPT_STEP = "script_step"
_ROWS = "_asyncmon_rows"  # kept on the run, since the script needs it after the sinks have gone
_PATIENCE = 1.0  # seconds that the script's call waits for the sinks' earlier rows

_all: OrderedWeakSet["Rows"] = OrderedWeakSet()


def row_writer(sink: object, run: Any) -> Callable[[WandbRow], object]:
    """The function with which `sink` logs a row."""
    if inspect.getattr_static(run, "step", None) is None:  # a stand-in, with no counter to share
        return lambda row: run.log(row)
    feeders = end_with(sink, run, _innermost(run, "finish"))
    attributes = vars(run)
    if _ROWS not in attributes:
        attributes[_ROWS] = Rows(run, feeders)
    rows: Rows = attributes[_ROWS]
    return rows.add


def _innermost(run: Any, method: str) -> str:
    """`wandb.log` is bound already, and `with run` skips `finish`. Both reach the private one."""
    if hasattr(run, f"_{method}"):
        return f"_{method}"
    return method


class Rows:
    """Follows a run's open row, and places the sinks' columns and the script's."""

    def __init__(self, run: Any, feeders: Feeders) -> None:
        self._run = run
        self._feeders = feeders
        self.forget_threads()
        self._number = 0  # of the open row
        self._has_asked = False  # for the counter, which a resumed run does not begin at 0
        self._ours: dict[str, Any] = {}  # in the open row: the sinks' columns, and `SCRIPT_STEP`
        self._scripts: dict[str, Any] = {}  # in the open row
        self._is_ahead = False  # of the script's steps, at some time
        patching.wrap(run, _innermost(run, "log"), self._log)
        _all.add(self)

    def forget_threads(self) -> None:
        self._lock = native.RLock()
        self._adding_thread: int | None = None

    def add(self, row: WandbRow) -> None:
        with self._lock:
            self._adding_thread = native.get_ident()
            try:
                if _overwrites(row, self._ours) or _overwrites(row, self._scripts):
                    self._run.log({}, commit=True)
                    self._begin_row(self._number + 1)
                self._run.log(row, commit=False)
                self._ours.update(row)
            finally:
                self._adding_thread = None

    def _log(
        self, log: patching.Function, /, data: Any, step: Any = None, commit: bool | None = None
    ) -> object:
        if self._adding_thread == native.get_ident() or not isinstance(data, Mapping):
            return log(data, step=step, commit=commit)
        self._wait_for_sinks()
        with self._lock:
            if step is None:
                return self._log_next(log, data, commit)
            return self._log_at(log, data, step, commit)

    def _log_next(self, log: patching.Function, data: WandbRow, commit: bool | None) -> object:
        if _overwrites(data, self._ours):
            log({}, commit=True)
            self._begin_row(self._number + 1)
        result = log(data, commit=commit)
        self._note(data, is_committed=commit is None or commit)
        return result

    def _log_at(
        self, log: patching.Function, data: WandbRow, step: int, commit: bool | None
    ) -> object:
        if not self._has_asked:
            self._number = self._run.step
            self._has_asked = True
        row = {SCRIPT_STEP: step, **data}
        first_free = self._number
        if _overwrites(row, self._ours):
            first_free += 1
        number = max(step, first_free)
        if number != step and not self._is_ahead:
            self._is_ahead = True
            self._run.define_metric("*", step_metric=SCRIPT_STEP)  # a curve's own axis still wins
        result = log(row, step=number, commit=commit)
        if number != self._number:
            self._begin_row(number)
        self._ours[SCRIPT_STEP] = row[SCRIPT_STEP]
        self._note(data, is_committed=bool(commit))
        return result

    def _note(self, data: WandbRow, is_committed: bool) -> None:
        if is_committed:
            self._begin_row(self._number + 1)
        else:
            self._scripts.update(_comparable(data))

    def _begin_row(self, number: int) -> None:
        self._number = number
        self._ours = {}
        self._scripts = {}

    def _wait_for_sinks(self) -> None:
        """Let the sinks catch up, or each late row would use up one of the script's numbers."""
        deadline = Deadline(_PATIENCE)
        for target in self._feeders.targets():
            flush = target.request_flush(blocking=True)
            try:
                flush.answered.wait(flush.is_answered, deadline.left)
            finally:
                target.withdraw(flush)


def _comparable(row: WandbRow) -> dict[str, Any]:
    """Its numbers, and None for the rest: a tensor or an image must not be kept alive."""
    kept = dict.fromkeys(row)
    for key, value in row.items():
        if isinstance(value, numbers.Real):
            kept[key] = value
    return kept


def _overwrites(row: WandbRow, present: WandbRow) -> bool:
    shared = _comparable({key: row[key] for key in row if key in present})
    return any(value is None or value != present[key] for key, value in shared.items())


def _reset_in_child() -> None:
    for rows in _all:
        rows.forget_threads()


after_fork(Layer.FEATURES, _reset_in_child)
