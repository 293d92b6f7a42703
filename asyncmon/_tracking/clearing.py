"""Keeping out of a folder that the program is deleting. A new file would make `rmtree` fail."""

from asyncmon._probes import stacks
from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.frames import module_of
from asyncmon._runtime.threads import outside_host_code

_MOMENT = 0.1  # seconds, in which an `rm -r` ends, or the program makes the folder again
_PATIENCE = 60.0
_DEEPEST = 50  # frames above those of `shutil`, as of an error handler


def wait_until_cleared() -> None:
    """Once a file of ours is deleted: wait until no thread is in `rmtree`, and a moment more."""
    deadline = Deadline(_PATIENCE)
    is_deleting = _is_in_rmtree()
    while deadline.left:
        was_deleting = is_deleting
        with outside_host_code():
            native.sleep(_MOMENT)
        is_deleting = _is_in_rmtree()
        if not (was_deleting or is_deleting):
            return


def _is_in_rmtree() -> bool:
    for frames in stacks.frames_of_other_threads(_DEEPEST).values():
        for frame in frames:
            if module_of(frame) == "shutil" and "rmtree" in frame.f_code.co_name:
                return True
    return False
