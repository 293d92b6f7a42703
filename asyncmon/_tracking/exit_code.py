"""How a process ends that runs no code of ours at its top, as under `asyncmon run`.

Python keeps an uncaught exception for those who ask at exit, but not a `SystemExit`, and it tells
nobody the exit code. It does read that exception's `code`, with no Python frame below. So `code`
becomes a property that looks who is asking.
"""

import ctypes
import gc
import os
import sys
from typing import Any

from asyncmon._probes import stacks
from asyncmon._runtime import endings, native, patching
from asyncmon._runtime.endings import Outcome
from asyncmon._runtime.frames import is_our_frame
from asyncmon._runtime.lifecycle import Layer, after_fork

_NO_FILE = ("", "-", "-c", "-m")  # what `sys.argv` begins with, if the program is no script
_STACK = "_asyncmon_stack"

_final: list[Outcome] = []


def watch() -> None:
    """Call it once, before the program can end."""
    stored = vars(SystemExit)["code"]
    get_frame = sys._getframe  # these are still there when the modules have been cleared
    note = _note

    def code(error: SystemExit) -> object:
        value = stored.__get__(error)
        if get_frame().f_back is None:
            note(error)
        return value

    [members] = gc.get_referents(vars(SystemExit))
    members["code"] = property(code, stored.__set__, stored.__delete__, stored.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        patching.wrap(sys, "exit", _raise_instance)


def note_missing_script() -> None:
    """Call it before the script runs. Python refuses one that is not there with no exception."""
    if sys.argv[0] not in _NO_FILE and not os.path.exists(sys.argv[0]):
        _final.append(Outcome("failed", FileNotFoundError(f"there is no file {sys.argv[0]!r}")))


def outcome() -> Outcome:
    """At exit: how the program ended."""
    if _final:
        return _final[0]
    return endings.OK if _has_outlived_its_error() else endings.of_process()


def uncaught_error() -> BaseException | None:
    """The one that has ended the main thread, if that has ended."""
    return None if _has_outlived_its_error() else getattr(sys, "last_value", None)


def _has_outlived_its_error() -> bool:
    """One at the prompt ends nothing. pytest leaves one that it has caught for a debugger."""
    if hasattr(sys, "ps1") and (sys.flags.interactive or not sys.argv[0]):
        return True
    traceback = getattr(sys, "last_traceback", None)
    return traceback is not None and traceback.tb_frame.f_back is not None


def stack_of(error: BaseException) -> stacks.Stack:
    """Where it was raised."""
    return vars(error).get(_STACK) or stacks.of_error(error)


def _note(error: SystemExit) -> None:
    _final.append(endings.outcome_of(error))


def _raise_instance(exit: patching.Function, *status: Any) -> None:
    """Python 3.11 makes the exception, and fills in its traceback, only if someone catches it."""
    try:
        exit(*status)
    except SystemExit as error:
        frames = stacks.thread_frames(native.get_ident())
        vars(error)[_STACK] = stacks.snapshot(frame for frame in frames if not is_our_frame(frame))
        raise


after_fork(Layer.FEATURES, _final.clear)
