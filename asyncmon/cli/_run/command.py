"""The arguments of `asyncmon run`, and how it becomes the user's command."""

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path

import psutil

import _asyncmon_hook
from asyncmon._events.secrets import mask, mask_command
from asyncmon._log.parts import DEFAULT_RUNS
from asyncmon._probes.sampling.pace import USUAL_INTERVAL_NS
from asyncmon._runtime import identity
from asyncmon._runtime.checks import check_duration, check_name
from asyncmon._text.values import counted, printable
from asyncmon._tracking.as_text import to_text
from asyncmon._tracking.command import Command
from asyncmon._tracking.job import new_folder
from asyncmon._tracking.options import check_sample_interval
from asyncmon.cli._run import program, reporter, summary
from asyncmon.cli._run.program import Refusal

_LONGEST_STEM = 100
_LONGEST_COMMAND = 8000  # characters, of which JSON can make 12 bytes each
_OPTIONS_WITH_VALUE = ("--dir", "--name", "--sample-interval", "--slow-after")


def run_command(args: Sequence[str]) -> int:
    """Replace this process with the command. It returns only if it cannot, or on Windows."""
    try:
        options, words = _parse(list(args))
    except SystemExit as refusal:
        return int(refusal.code or 0)
    try:
        file, arguments = program.resolve(words)
        command = _describe(options, words)
        is_told = not options.quiet and not identity.place().rank
        if sys.platform == "win32":  # whose `exec` starts another process, and ends this one
            return _run_as_child(file, arguments, command, is_told)
        return _become(file, arguments, command, is_told)
    except Refusal as refusal:
        print(f"asyncmon: {printable(mask(str(refusal)))}", file=sys.stderr)
        return refusal.exit_code


def _describe(options: argparse.Namespace, words: list[str]) -> Command:
    words = mask_command(words)
    script = program.script_of(words)
    name = program.stem_of(script)[:_LONGEST_STEM]
    if options.dir:
        folder = Path(os.path.abspath(os.path.expanduser(options.dir)))
        name = folder.name
    else:
        folder = new_folder(DEFAULT_RUNS, name).absolute()
    _check_folder(folder)
    try:
        name = check_name(options.name or name)
        sample_interval = check_sample_interval(options.sample_interval, "--sample-interval")
        slow_after = None
        if options.slow_after:
            slow_after = check_duration(options.slow_after, "--slow-after", ", or 0 for none")
    except ValueError as error:
        raise Refusal(str(error)) from None
    return Command(
        id=uuid.uuid4().hex,
        words=_shortened(words),
        script=script,
        folder=str(folder),
        is_new_folder=not options.dir and not identity.agent_has_store(),
        name=name,
        host=identity.host(),
        pid=os.getpid(),
        sample_interval=sample_interval,
        slow_after=slow_after,
    )


def _shortened(words: list[str]) -> list[str]:
    """They must fit into one variable of the environment. A digest stands for the rest."""
    sizes = itertools.accumulate(len(word) + 4 for word in words)
    kept = sum(size <= _LONGEST_COMMAND for size in sizes)
    if kept == len(words):
        return words
    digest = zlib.crc32(ascii(words[kept:]).encode())
    return [*words[:kept], f"[{counted(len(words) - kept, 'more word')}, CRC {digest:08x}]"]


def _check_folder(folder: Path) -> None:
    """Refuse now what the job's processes could not write to. The first of them will make it."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir():
        reason = "it is a file" if nearest == folder else f"{nearest} is a file"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        reason = f"{nearest} is not writable"
    else:
        return
    raise Refusal(f"cannot write a run to {folder}: {reason}; choose another folder with --dir")


def _become(file: str, arguments: list[str], command: Command, is_told: bool) -> int:
    if is_told:
        try:
            command.reporter = reporter.start(command)
        except OSError as error:
            print(f"asyncmon: there will be no summary: {error.strerror}", file=sys.stderr)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which exec passes on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(file, arguments, _environment(command))
    except OSError as error:
        command.dismiss_reporter()
        raise program.refusal_for(error, arguments[0]) from None


def _run_as_child(file: str, arguments: list[str], command: Command, is_told: bool) -> int:
    with subprocess.Popen([file, *arguments[1:]], env=_environment(command)) as child:
        while child.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the child gets it too
                child.wait()
    if is_told:
        summary.tell(command, None)
    return child.returncode


def _environment(command: Command) -> dict[str, str]:
    startup = str(Path(_asyncmon_hook.__file__).with_name("startup"))
    environment = dict(os.environ)
    # Python sets this where there is no locale. The process's first environment lacks it then.
    environment.pop("LC_CTYPE", None)
    if locale := psutil.Process().environ().get("LC_CTYPE"):
        environment["LC_CTYPE"] = locale
    environment.pop(_asyncmon_hook.PARENT, None)  # of a job that this command was typed in
    environment.pop(_asyncmon_hook.MAILBOX, None)
    environment[_asyncmon_hook.COMMAND] = to_text(command)
    environment.pop(_asyncmon_hook.UNSAMPLED, None)
    if command.sample_interval is None:
        environment[_asyncmon_hook.UNSAMPLED] = "1"
    environment[_asyncmon_hook.STARTUP] = startup
    paths = [startup, environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def _parse(args: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = _parser()
    ours, words = _split(args)
    options = parser.parse_args(ours)
    if words in ([], ["-m"], [""]):
        parser.error("name a script, a command, or a module after -m")
    return options, words


def _split(args: list[str]) -> tuple[list[str], list[str]]:
    """Our own options, and the command's words."""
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
        usage="%(prog)s [OPTIONS] COMMAND...",
        description="Run a program unchanged, and say where its time went or why it died.",
        epilog="COMMAND is a script, -m and a module, or any command, with its arguments.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--dir",
        metavar="FOLDER",
        help="where to store the run; one that is there is resumed (default: a new one in runs/)",
    )
    parser.add_argument("--name", help="the run's name in reports")
    parser.add_argument(
        "--sample-interval",
        metavar="SECONDS",
        type=float,
        default=USUAL_INTERVAL_NS / 1e9,
        help="between samples of the stacks, or 0 for none (default: %(default)s)",
    )
    parser.add_argument(
        "--slow-after",
        metavar="SECONDS",
        type=float,
        default=1.0,
        help="explain a server's requests that take longer, or 0 for none (default: %(default)s)",
    )
    parser.add_argument("--quiet", action="store_true", help="print nothing at the end")
    return parser
