"""What `asyncmon run` prints at the end, once for the job."""

import contextlib
import os
import shlex
import sys

from asyncmon._runtime import endings, native
from asyncmon._runtime.clock import Deadline
from asyncmon._text.plain import as_text
from asyncmon._text.sections import Paragraph, Section, Sentence
from asyncmon._tracking.folder import Peer, peers_in
from asyncmon._tracking.session import Session
from asyncmon.runs import load
from asyncmon.runs._report import views

_PATIENCE = 3.0  # seconds for the job's other processes to log their ends
_LARGEST = 100 * 2**20  # bytes of logs; reading more would hold up the exit


def tell(session: Session, shells_folder: str) -> None:
    """Print the run's summary to stderr, and where it is stored."""
    if session.rank or not hasattr(session, "attempt"):  # its script's `track` may have failed
        return
    try:
        sections = _diagnosis(session)
    except (OSError, ValueError) as error:
        sections = [Paragraph([Sentence(f"asyncmon: cannot read the run: {error}")])]
    folder = _as_typed(session, shells_folder)
    sections.append(
        Paragraph([Sentence(f"Stored in {folder}. For more: asyncmon report {folder}")])
    )
    if not endings.is_sudden():  # else Python would not flush it either
        with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed
            sys.stdout.flush()
    # Not through `sys.stderr`: the script may have replaced that, or be stopped while it holds it.
    with contextlib.suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        print(f"\n{as_text(sections)}", file=stderr)


def _as_typed(session: Session, shells_folder: str) -> str:
    """The run's folder as it is typed in the shell, whose own folder the script may have left."""
    folder = os.path.relpath(session.folder, shells_folder)
    if folder.startswith(".."):
        folder = str(session.folder)
    return shlex.quote(folder)


def _diagnosis(session: Session) -> list[Section]:
    """The summary of this job's run alone, as others may share its folder."""
    deadline = Deadline(_PATIENCE)
    while deadline.left and any(map(_is_at_work, _peers(session))):
        native.sleep(0.1)
    logs = [peer.file for peer in _peers(session)]
    if sum(log.stat().st_size for log in logs) > _LARGEST:
        return []
    run = load(logs or session.folder)
    return views.summary(run.to_dict(group_by=()))


def _peers(session: Session) -> list[Peer]:
    return [peer for peer in peers_in(session.folder) if peer.has(run_id=session.attempt.run_id)]


def _is_at_work(peer: Peer) -> bool:
    return not peer.is_this_process() and peer.is_running_here()
