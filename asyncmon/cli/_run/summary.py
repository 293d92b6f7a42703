"""What `asyncmon run` prints at the end, once for the job."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

from asyncmon._log.lines import LogLines
from asyncmon._log.parts import Listing
from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline
from asyncmon._state.format import state_path
from asyncmon._state.presence import write_down_oom_kills
from asyncmon._text.plain import as_text
from asyncmon._text.sections import Paragraph, Section, Sentence
from asyncmon._text.values import printable
from asyncmon._tracking.command import Command
from asyncmon._tracking.folder import Peer, peers_in

_PATIENCE = 3.0  # seconds for the job's other processes to log their ends
_LARGEST = 100 * 2**20  # bytes of text; reading more would hold up the exit


def tell(command: Command, told: Path | None, has_failed: bool | None = None) -> None:
    """Print it to stderr.

    `told` is the folder of the program's own latest `track`. `has_failed` is what the command's
    own process has said of its end, as only a Python does.
    """
    folders = dict.fromkeys([Path(command.folder), told or Path(command.folder)])
    used = [folder for folder in folders if _launched(command, folder)]
    program = printable(command.words[0])
    if not used:
        _print(f"asyncmon: nothing was tracked, as {program} started no Python that has asyncmon")
        return
    launched = _launched(command, used[-1])
    if all(peer.fields.get("rank") for peer in launched):
        return  # the host of rank 0 speaks for the job
    remarks = []
    if has_failed is None and all(peer.pid != command.pid for peer in launched):
        remarks.append(f"This covers the Python processes, and not how {program} itself ended.")
    for folder in used:
        try:
            report = _report(command, folder)
        except (OSError, ValueError) as error:
            sections = [Paragraph([Sentence(f"asyncmon: cannot read the run: {error}")])]
            _print_with_folder(sections, folder)
            return
        # The program's own run is the one to show, unless the command's has steps.
        if folder == used[-1] or report is None or report["last_step"] is not None:
            if has_failed and report is not None and report["status"] == "ok":
                remarks.append(f"But {program} failed, outside of what this run covers.")
            _print_with_folder(
                [*_sections(report), Paragraph(list(map(Sentence, remarks)))], folder
            )
            return


def _report(command: Command, folder: Path) -> dict[str, Any] | None:
    """Of this job's run alone, as others may share its folder. None if it is too large."""
    from asyncmon.runs import load  # only now, as the job is better off without its start-up

    deadline = Deadline(_PATIENCE)
    while deadline.left and any(peer.is_running_here() for peer in _peers(command, folder)):
        native.sleep(0.1)
    logs = [peer.file for peer in _peers(command, folder)]
    with contextlib.suppress(OSError):
        write_down_oom_kills(map(state_path, logs))
    listing = Listing(folder)
    if sum(LogLines(log, listing=listing).size for log in logs) > _LARGEST:
        return None
    return load(logs).to_dict(group_by=())


def _sections(report: dict[str, Any] | None) -> list[Section]:
    from asyncmon.runs._report import views

    return [] if report is None else views.summary(report)


def _launched(command: Command, folder: Path) -> list[Peer]:
    """The processes of this command that have a log there, the newest last."""
    with contextlib.suppress(OSError):
        peers = [peer for peer in peers_in(folder) if peer.has(launch=command.id)]
        return sorted(peers, key=lambda peer: peer.started)
    return []


def _peers(command: Command, folder: Path) -> list[Peer]:
    """Those of its run, also of other ranks' commands and of earlier attempts."""
    run_id = _launched(command, folder)[-1].attempt.run_id
    return [peer for peer in peers_in(folder) if peer.has(run_id=run_id)]


def _print_with_folder(sections: list[Any], folder: Path) -> None:
    with contextlib.suppress(ValueError, OSError):  # it lies elsewhere, as on another drive
        folder = folder.relative_to(Path.cwd())
    typed = shlex.quote(str(folder))
    stored = Paragraph([Sentence(f"Stored in {typed}. For more: asyncmon report {typed}")])
    _print(f"\n{as_text([*sections, stored])}")


def _print(text: str) -> None:
    with contextlib.suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        print(text, file=stderr)
