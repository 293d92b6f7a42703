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
from asyncmon.integrations import _auto

_OPTIONS_WITH_VALUE = ("--dir", "--name")


def run_script(args: Sequence[str]) -> int:
    """Run the script inside `track`. It ends as the script does, so it raises what that raises."""
    try:
        options, script = _parse(list(args))
    except SystemExit as refusal:
        return int(refusal.code or 0)
    if options.dir:
        folder = options.dir
        name = options.name or None
    else:
        folder = new_folder(Path("runs"), script.stem)
        name = options.name or script.stem
    try:
        config = {"command": mask_command(script.command)}
        track(folder, name=name, config=config).__enter__()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        print(f"asyncmon: {reason}", file=sys.stderr)
        return 2
    session = current()
    command = _Command(session, options.quiet)
    _auto.install(session)
    try:
        script.run()
    except BaseException as error:
        command.outcome = outcome_of(error)
        script.hide_own_frames(error)
        raise
    command.outcome = OK
    return 0


class _Command:
    """Ends the run at exit, so that it covers the script's threads and its `atexit` functions."""

    def __init__(self, session: Session, is_quiet: bool) -> None:
        self.outcome = CANCELLED  # which stays if a second Ctrl-C interrupts our look at the first
        self._own = session
        self._latest = session  # the script's, once it calls `track` itself
        self._pid = os.getpid()
        self._shells_folder = os.getcwd()
        before_entering.append(self._give_way)
        ahead_of_exit_hooks(self._end)
        if not is_quiet:
            at_exit(Phase.WARNINGS, self._tell)  # which is also reached on SIGTERM

    def _give_way(self, scripts_session: Session) -> None:
        if self._latest is self._own:
            self._own.withdraw()
        self._latest = scripts_session

    def _end(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # `atexit` would print our traceback for it
            self._own.leave(self.outcome)

    def _tell(self, deadline: object) -> None:
        if os.getpid() == self._pid:
            summary.tell(self._latest, self._shells_folder)


def _parse(args: list[str]) -> tuple[argparse.Namespace, Script]:
    parser = _parser()
    ours, command = _split(args)
    options = parser.parse_args(ours)
    if command in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    first = command[0]
    if first != "-m" and not os.path.exists(first):
        problem = f"there is no file {first!r}"
        if re.fullmatch(r"python[\d.]*", first):
            problem += "; leave out 'python'"
        parser.error(problem)
    return options, Script(command)


def _split(args: list[str]) -> tuple[list[str], list[str]]:
    """Our own options, and what would follow `python`."""
    end = 0
    while end < len(args) and _is_our_option(args[end]):
        end += 2 if args[end] in _OPTIONS_WITH_VALUE else 1
        if args[end - 1 : end] == ["--"]:
            break
    ours = [arg for arg in args[:end] if arg != "--"]
    command = args[end:]
    if command and command[0].startswith("-m") and command[0] != "-m":  # as in `-mpytest`
        module = command[0].removeprefix("-m")
        command = ["-m", module, *command[1:]]
    return ours, command


def _is_our_option(arg: str) -> bool:
    return arg.startswith("-") and not arg.startswith("-m")


def _parser() -> argparse.ArgumentParser:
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
    return parser
