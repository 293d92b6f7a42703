"""The step at which a plain loop goes on, once it has loaded an optimizer's state.

Most optimizers count their updates, but SGD does not, and updates are not always steps. So a hidden
file in the run's folder notes how many steps each checkpoint holds.
"""

import contextlib
import os
from collections import deque
from pathlib import Path
from typing import Any

from asyncmon._tracking import session

_NOTES = ".checkpoints"
_MOST_LOADED = 100
_NO_FILE = "end"  # stands for a checkpoint that was not seen, at the end of an attempt


class Resuming:
    def __init__(self) -> None:
        self._loaded: deque[str] = deque(maxlen=_MOST_LOADED)  # the marks of the latest files
        self._has_saved = False
        self._has_read_own_state = False

    def note_save(self, file: str, steps: int) -> None:
        self._has_saved = True
        _note(_mark_of(file), steps)

    def note_end(self, steps: int) -> None:
        if not self._has_saved:
            _note(_NO_FILE, steps)

    def note_load(self, file: str) -> None:
        self._loaded.append(_mark_of(file))

    def note_state_dict(self) -> None:
        self._has_read_own_state = True

    def steps_in(self, optimizers_state: dict[str, Any]) -> int:
        """Those of the very checkpoint, or the optimizer's own count, or those of the latest."""
        notes = _notes()
        for mark, steps in reversed(notes):
            if mark in self._loaded:
                return steps
        states = list(optimizers_state.get("state", {}).values())
        if states and isinstance(states[0], dict) and "step" in states[0]:
            return int(states[0]["step"])
        is_own = self._has_read_own_state and not states  # as accelerate loads into a new one
        self._has_read_own_state = False
        return notes[-1][1] if notes and not is_own else 0


def _mark_of(file: str) -> str:
    """It stays the same when the file is renamed."""
    try:
        status = os.stat(file)
    except OSError:
        return "missing"
    return f"{status.st_size}-{status.st_mtime_ns}"


def _path() -> Path | None:
    present = session.current()
    return None if present is None else present.folder / _NOTES


def _note(mark: str, steps: int) -> None:
    if (path := _path()) is not None:
        with contextlib.suppress(OSError), path.open("a") as file:
            file.write(f"{mark} {steps}\n")


def _notes() -> list[tuple[str, int]]:
    notes = []
    if (path := _path()) is not None:
        with contextlib.suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                mark, _, steps = line.partition(" ")
                if steps.isdecimal():
                    notes.append((mark, int(steps)))
    return notes
