"""Reading what faulthandler has written of a crash."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from asyncmon._probes import stacks

_SIGNALS = {
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
    "Segmentation fault": "SIGSEGV",
}
_MOST_THREADS = 100  # that faulthandler lists
_FATAL = re.compile(f"Fatal Python error: ({'|'.join(_SIGNALS)})")
_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*most recent call first\):", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*\S)', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


class Crash(NamedTuple):
    signal: str
    line: stacks.Line | None
    """The user's, or else the innermost."""
    is_in_python_thread: bool
    """If not, the line is that of the main thread."""
    stack: str


def crashes_in(written: bytes, library_folders: tuple[str, ...]) -> Iterator[Crash]:
    """`library_folders` are those of the process that has crashed."""
    _, *parts = _FATAL.split(written.decode("ascii", errors="replace"))
    for description, dump in zip(parts[::2], parts[1::2], strict=True):
        yield _crash(_SIGNALS[description], dump, library_folders)


def _crash(signal: str, dump: str, library_folders: tuple[str, ...]) -> Crash:
    _, *parts = _THREAD.split(dump)
    threads = list(zip(parts[::2], parts[1::2], strict=True))
    current = [frames for title, frames in threads if title != "Thread"]
    mains = [frames for _, frames in threads[-1:]]  # the oldest thread comes last
    is_cut_short = len(threads) >= _MOST_THREADS or "<freed thread state>" in dump
    if is_cut_short and not current:
        return Crash(signal, None, True, "")
    frames = _FRAME.findall(next(iter(current + mains), ""))[::-1]
    stack = [
        stacks.Line(_unescaped(file), int(number), _unescaped(function), module="")
        for file, number, function in frames
    ]
    outside = [line for line in stack if not line.file.startswith(library_folders)]
    line = stacks.line_to_blame(outside) or stacks.line_to_blame(stack)
    text = "\n".join(f'  File "{one.file}", line {one.number}, in {one.function}' for one in stack)
    return Crash(signal, line, bool(current), text)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), text)
