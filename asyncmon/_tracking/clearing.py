"""Keeping out of a folder that the program is deleting. A new file would make `rmtree` fail."""

import os
from pathlib import Path

from asyncmon._probes import stacks
from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.frames import module_of
from asyncmon._runtime.threads import outside_host_code

_UNSEEN = 0.5  # seconds for a deletion by another process; all pass if it deletes only files
_PATIENCE = 60.0  # for one by this process
_POLL = 0.02
_DEEPEST = 50  # frames above those of `shutil`, as of an error handler


def wait_until_cleared(folder: Path, status: os.stat_result) -> None:
    """Once a file of ours is deleted: wait for the folder with that status to go too."""
    unseen = Deadline(_UNSEEN)
    patience = Deadline(_PATIENCE)
    while _stands(folder, status) and (unseen.left or (patience.left and _is_in_rmtree())):
        with outside_host_code():
            native.sleep(_POLL)


def _stands(folder: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(folder.stat(), status)
    except OSError:
        return False


def _is_in_rmtree() -> bool:
    for frames in stacks.frames_of_other_threads(_DEEPEST).values():
        for frame in frames:
            if module_of(frame) == "shutil" and "rmtree" in frame.f_code.co_name:
                return True
    return False
