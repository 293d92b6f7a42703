"""Keeping out of a folder that the program is deleting. A new file would make `rmtree` fail."""

import contextlib
import os
from pathlib import Path

from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.threads import outside_host_code

_PATIENCE = 0.5  # seconds; all of it passes if the program deletes only files
_POLL = 0.01


def wait_for_removal(folder: Path, status: os.stat_result) -> None:
    """Once a file of ours is deleted: wait a little for the folder with that status to go too."""
    deadline = Deadline(_PATIENCE)
    with outside_host_code(), contextlib.suppress(OSError):
        while deadline.left and os.path.samestat(folder.stat(), status):
            native.sleep(_POLL)
