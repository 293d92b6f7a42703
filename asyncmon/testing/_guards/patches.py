"""Hooks into event loops and threads, which are in place only while a guard needs them."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from asyncmon._probes import stacks
from asyncmon._probes.running_loops import loop_in
from asyncmon._runtime import native
from asyncmon._runtime.patching import Function, Undo, replace


class Patches:
    """Wrappers around other code's functions, and perhaps a trio instrument, that guards share.

    `install()` replaces the functions, and yields what undoes each. A wrapper must pass calls
    through while no guard is active, as it may stay in place for longer.
    """

    _all: ClassVar[list["Patches"]] = []
    _lock = native.RLock()
    _are_kept = False

    def __init__(self, install: Callable[[], Iterator[Undo]], instrument: object = None) -> None:
        self._install = install
        self._instrument = instrument
        self._users = 0
        self._undos: list[Undo] = []  # empty unless the patches are in place
        self._all.append(self)

    @classmethod
    def keep(cls, are_kept: bool) -> None:
        """Whether to leave unused patches in place. Patching for each test would slow a suite."""
        if are_kept == cls._are_kept:
            return
        with cls._lock:
            cls._are_kept = are_kept
            for patches in cls._all:
                cls._undo_if_unused(patches)

    def acquire(self) -> None:
        """Have the patches in place until `release`."""
        with self._lock:
            self._users += 1
            if self._undos:
                return
            self._undos.extend(self._install())
            if self._instrument is not None:
                self._instrument_trio()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._are_kept:
                self._undo_if_unused()

    def _instrument_trio(self) -> None:
        """Give the instrument to the runs of all threads, and to those that start later."""
        trio = installed("trio._core._run")
        if trio is None:
            return
        self._undos.append(replace(trio, "setup_runner", self._around_trio_start))
        self._undos.append(self._remove_instrument)
        for runner in filter(None, [_own_trio_run(), *_other_trio_runs()]):
            runner.instruments.add_instrument(self._instrument)

    def _around_trio_start(self, setup_runner: Function) -> Function:
        def set_up(*args: Any, **options: Any) -> Any:
            runner = setup_runner(*args, **options)
            if self._undos:
                runner.instruments.add_instrument(self._instrument)
            return runner

        return set_up

    def _remove_instrument(self) -> None:
        """Other threads' runs keep it, as one would crash if it went in the middle of a step."""
        runner = _own_trio_run()
        # trio drops one that was interrupted.
        if runner is not None and self._instrument in runner.instruments["_all"]:
            runner.instruments.remove_instrument(self._instrument)

    def _undo_if_unused(self) -> None:
        if self._users or self._are_kept:
            return
        while self._undos:
            undo = self._undos.pop()
            undo()


def _own_trio_run() -> Any:
    return getattr(installed("trio._core._run").GLOBAL_RUN_CONTEXT, "runner", None)


def _other_trio_runs() -> Iterator[Any]:
    for thread_id, frames in stacks.frames_of_other_threads(sys.maxsize).items():
        if loop := loop_in(frames, thread_id):
            yield loop.find_runner()


@functools.cache
def installed(module: str) -> Any:
    """The module, or None. It is imported now, as a test may be the first to use it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # a suite may turn them into errors
            return importlib.import_module(module)
    except ImportError:  # missing or broken, so no test can be running on it
        return None
