"""What `asyncmon run` prints at the end, once for the job."""

import contextlib
import os
import shlex
import sys

from asyncmon._runtime import endings, native
from asyncmon._runtime.clock import Deadline
from asyncmon._tracking.folder import Peer, peers_in
from asyncmon._tracking.session import Session
from asyncmon.runs import format_value, load

_PATIENCE = 3.0  # seconds for the job's other processes to log their ends
_LARGEST = 100 * 2**20  # bytes of logs; reading more would hold up the exit


def tell(session: Session, shells_folder: str) -> None:
    """Paths are shown from the shell's folder, which the script may have left."""
    if session.rank or not hasattr(session, "attempt"):  # its script's `track` may have failed
        return
    folder = os.path.relpath(session.folder, shells_folder)
    folder = format_value(shlex.quote(str(session.folder) if folder.startswith("..") else folder))
    try:
        parts = _diagnosis(session)
    except (OSError, ValueError) as error:
        parts = [f"asyncmon: cannot read the run: {error}"]
    parts.append(f"Stored in {folder}. For more: asyncmon report {folder}")
    if not endings.is_sudden():  # else Python would not flush it either
        with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed
            sys.stdout.flush()
    # Not through `sys.stderr`: the script may have replaced that, or be stopped while it holds it.
    with contextlib.suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        print("", "\n\n".join(parts), sep="\n", file=stderr)


def _diagnosis(session: Session) -> list[str]:
    """Of this job's run alone, as others may share its folder."""
    deadline = Deadline(_PATIENCE)
    while deadline.left and any(map(_is_at_work, _peers(session))):
        native.sleep(0.1)
    logs = [peer.file for peer in _peers(session)]
    if sum(log.stat().st_size for log in logs) > _LARGEST:
        return []
    run = load(logs or session.folder)
    return [part for part in str(run).split("\n\n") if part[:6] != "Stats "]


def _peers(session: Session) -> list[Peer]:
    return [peer for peer in peers_in(session.folder) if peer.has(run_id=session.attempt.run_id)]


def _is_at_work(peer: Peer) -> bool:
    return not peer.is_this_process() and peer.is_running_here()
