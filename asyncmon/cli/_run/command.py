"""The arguments of `asyncmon run`, and the run that it tracks from its start to exit."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from asyncmon._events.secrets import mask_command
from asyncmon._runtime.endings import CANCELLED, OK, outcome_of
from asyncmon._runtime.lifecycle import Phase, ahead_of_exit_hooks, at_exit
from asyncmon._tracking.job import new_folder
from asyncmon._tracking.session import Session, before_entering, current
from asyncmon._tracking.track import track
from asyncmon.cli._run import summary
from asyncmon.cli._run.script import Script
from asyncmon.integrations import _auto as patches

_OWN_OPTIONS = ("--dir", "--name")


def run_script(args: Sequence[str]) -> int:
    """It ends as the script does, so it may also raise what that raises."""
    try:
        options, script = _parse(list(args))
    except SystemExit as refusal:
        return int(refusal.code or 0)
    name = options.name or (None if options.dir else script.stem)
    folder = options.dir or new_folder(Path("runs"), script.stem)
    try:
        config = {"command": mask_command(script.command)}
        track(folder, name=name, config=config).__enter__()
    except (OSError, ValueError) as error:
        print(f"asyncmon: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
        return 2
    session = current()
    command = _Command(session, options.quiet)
    patches.install(session)
    try:
        script.run()
    except BaseException as error:
        command.outcome = outcome_of(error)
        script.hide_own_frames(error)
        raise
    command.outcome = OK
    return 0


class _Command:
    """The run ends at exit, so it covers the script's threads and its `atexit` functions."""

    def __init__(self, session: Session, is_quiet: bool) -> None:
        self.outcome = CANCELLED  # which stays if a second Ctrl-C interrupts our look at the first
        self._own = self._latest = session
        self._pid, self._shells_folder = os.getpid(), os.getcwd()
        before_entering.append(self._give_way)
        ahead_of_exit_hooks(self._end)
        if not is_quiet:
            at_exit(Phase.WARNINGS, self._tell)  # which is also reached on SIGTERM

    def _give_way(self, scripts: Session) -> None:
        if self._latest is self._own:
            self._own.withdraw()
        self._latest = scripts

    def _end(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # `atexit` would print our traceback for it
            self._own.leave(self.outcome)

    def _tell(self, deadline: object) -> None:
        if os.getpid() == self._pid:
            summary.tell(self._latest, self._shells_folder)


def _parse(args: list[str]) -> tuple[argparse.Namespace, Script]:
    parser = argparse.ArgumentParser(
        prog="asyncmon run",
        usage="%(prog)s [--dir FOLDER] [--name NAME] [--quiet] (script.py | -m module) [ARGS...]",
        description="Run a Python program unchanged, and say where its time went or why it died.",
        epilog="Everything after the script or the module belongs to it.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--dir",
        metavar="FOLDER",
        help="where to store the run; one that is there is resumed (default: a new one in runs/)",
    )
    parser.add_argument("--name", help="the run's name in reports")
    parser.add_argument("--quiet", action="store_true", help="print nothing at the end")
    end = 0
    while end < len(args) and args[end].startswith("-") and not args[end].startswith("-m"):
        end += 2 if args[end] in _OWN_OPTIONS else 1
        if args[end - 1 : end] == ["--"]:
            break
    options = parser.parse_args([each for each in args[:end] if each != "--"])
    command = args[end:]
    if command and command[0].startswith("-m") and command[0] != "-m":
        command[:1] = "-m", command[0][2:]
    if command in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    if command[0] != "-m" and not os.path.exists(command[0]):
        hint = "; leave out 'python'" if re.fullmatch(r"python[\d.]*", command[0]) else ""
        parser.error(f"there is no file {command[0]!r}{hint}")
    return options, Script(command)
