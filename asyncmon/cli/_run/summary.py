"""What `asyncmon run` prints at the end, once for the job."""

import contextlib
import os
import shlex
import sys
import time

from asyncmon.runs import format_value, load
from asyncmon.runs._track import Tracking
from asyncmon.runs._track_attempt import others_are_running

_PATIENCE = 3.0  # seconds for the job's other processes to log their ends
_LARGEST = 100 * 2**20  # bytes of logs; reading more would hold up the exit


def tell(tracking: Tracking, shells_folder: str) -> None:
    """Paths are shown from the shell's folder, which the script may have left."""
    if tracking.rank:
        return
    folder = os.path.relpath(tracking.folder, shells_folder)
    folder = format_value(shlex.quote(str(tracking.folder) if folder.startswith("..") else folder))
    try:
        parts = _diagnosis(tracking)
    except (OSError, ValueError) as error:
        parts = [f"asyncmon: cannot read the run: {error}"]
    parts.append(f"Stored in {folder}. For more: asyncmon report {folder}")
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the script may have closed it
        sys.stdout.flush()
    # Not through `sys.stderr`: the script may have replaced that, or be stopped while it holds it.
    with contextlib.suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        print("", "\n\n".join(parts), sep="\n", file=stderr)


def _diagnosis(tracking: Tracking) -> list[str]:
    deadline = time.monotonic() + _PATIENCE
    while others_are_running(tracking.folder) and time.monotonic() < deadline:
        time.sleep(0.1)
    if sum(log.stat().st_size for log in tracking.folder.glob("*.jsonl")) > _LARGEST:
        return []
    return [part for part in str(load(tracking.folder)).split("\n\n") if part[:6] != "Stats "]
