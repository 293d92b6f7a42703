"""Hooks into event loops and threads, which are in place only while a guard needs them."""

import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from asyncmon._runtime.patching import Function, Undo, replace


class Patches:
    """Wrappers around other code's functions, and perhaps a trio instrument, that guards share.

    `install()` replaces the functions, and yields what undoes each. A wrapper must pass calls
    through while no guard is active, as it may stay in place for longer.
    """

    _all: ClassVar[list["Patches"]] = []
    _lock = threading.RLock()
    _are_kept = False

    def __init__(self, install: Callable[[], Iterator[Undo]], instrument: object = None) -> None:
        self._install = install
        self._instrument = instrument
        self._users = 0
        self._undos: list[Undo] = []  # empty unless the patches are in place
        # The instruments of each trio run that has ours, by their id, as they are unhashable.
        self._trio_runs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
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
            if not self._undos:
                self._undos.extend(self._install())
            elif self._users == 1:
                return  # they were kept, so every trio run since has the instrument
            if self._instrument is not None:
                self._instrument_trio()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._are_kept:
                self._undo_if_unused()

    def _instrument_trio(self) -> None:
        """Give the instrument to the calling thread's run, and to those that start later."""
        trio = installed("trio._core._run")
        if trio is None:
            return
        if self._users == 1:
            self._undos.append(replace(trio, "setup_runner", self._around_trio_start))
        if runner := getattr(trio.GLOBAL_RUN_CONTEXT, "runner", None):
            self._add_instrument(runner.instruments)

    def _around_trio_start(self, setup_runner: Function) -> Function:
        def set_up(*args: Any, **options: Any) -> Any:
            runner = setup_runner(*args, **options)
            if self._undos:
                self._add_instrument(runner.instruments)
            return runner

        return set_up

    def _add_instrument(self, instruments: Any) -> None:
        instruments.add_instrument(self._instrument)
        self._trio_runs[id(instruments)] = instruments

    def _undo_if_unused(self) -> None:
        if self._users or self._are_kept or not self._undos:
            return
        for instruments in list(self._trio_runs.values()):
            if self._instrument in instruments["_all"]:  # trio drops one that was interrupted
                instruments.remove_instrument(self._instrument)
        self._trio_runs.clear()
        while self._undos:
            undo = self._undos.pop()
            undo()


@functools.cache
def installed(module: str) -> Any:
    """The module, or None. It is imported now, as a test may be the first to use it."""
    try:
        return importlib.import_module(module)
    except ImportError:  # missing or broken, so no test can be running on it
        return None
