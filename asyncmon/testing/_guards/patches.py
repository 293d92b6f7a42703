"""Hooks into event loops and threads, which are in place only while a guard needs them."""

import functools
import importlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from asyncmon._runtime import patching

Function = patching.Function
Wrap = Callable[[Any, str, Callable[[Function], Function]], None]


class Patches:
    """Wrappers around other code's functions, and perhaps a trio instrument, that guards share.

    `install(wrap)` calls `wrap(class or module, name, make_wrapper)` for each function. A wrapper
    must pass calls through while no guard is active, as it may stay in place for longer.
    """

    _all: ClassVar[list["Patches"]] = []
    _lock = threading.RLock()
    _are_kept = False

    def __init__(self, install: Callable[[Wrap], None], instrument: object = None) -> None:
        self._install, self._instrument = install, instrument
        self._users = 0
        self._wrapped: list[patching.Undo] = []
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
        with self._lock:
            self._users += 1
            if not self._wrapped:
                self._install(self._wrap)
            elif self._users == 1:
                return  # they were kept, so every trio run since has the instrument
            if self._instrument and (trio := installed("trio._core._run")):
                self._instrument_trio(trio)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._are_kept:
                self._undo_if_unused()

    def _wrap(self, owner: Any, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        self._wrapped.append(patching.replace(owner, name, make_wrapper))

    def _instrument_trio(self, trio: Any) -> None:
        if self._users == 1:
            self._wrap(trio, "setup_runner", self._around_trio_start)
        if runner := getattr(trio.GLOBAL_RUN_CONTEXT, "runner", None):
            self._add_instrument(runner.instruments)

    def _around_trio_start(self, setup_runner: Function) -> Function:
        def set_up(*args: Any, **options: Any) -> Any:
            runner = setup_runner(*args, **options)
            if self._wrapped:
                self._add_instrument(runner.instruments)
            return runner

        return set_up

    def _add_instrument(self, instruments: Any) -> None:
        instruments.add_instrument(self._instrument)
        self._trio_runs[id(instruments)] = instruments

    def _undo_if_unused(self) -> None:
        if self._users or self._are_kept or not self._wrapped:
            return
        for instruments in list(self._trio_runs.values()):
            if self._instrument in instruments["_all"]:  # trio drops one that was interrupted
                instruments.remove_instrument(self._instrument)
        self._trio_runs.clear()
        while self._wrapped:
            self._wrapped.pop()()


@functools.cache
def installed(module: str) -> Any:
    """The module, or None. It is imported now, as a test may be the first to use it."""
    try:
        return importlib.import_module(module)
    except ImportError:  # missing or broken, so no test can be running on it
        return None
