"""The job that `asyncmon run` has started, as each of its processes learns of it."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Literal

import msgspec

from _asyncmon_hook import COMMAND
from asyncmon._runtime import identity
from asyncmon._tracking.as_text import from_text
from asyncmon.remote._messages import with_length
from asyncmon.remote._workers import protocol

Kind = Literal["folder", "end", "failed end", "never started"]

_PATIENCE = 20.0  # seconds for which the job's exit waits for its summary


class Notice(msgspec.Struct):
    """What a process tells the one that will print the summary."""

    secret: bytes
    kind: Kind
    folder: bytes | None = None  # of a run


class Command(msgspec.Struct):
    id: str
    words: list[str]  # as typed, but for their secrets
    script: str  # the name of the script, the module or the program
    folder: str
    is_new_folder: bool  # the command has made it up
    name: str
    host: str
    pid: int
    sample_interval: int | None  # in nanoseconds
    slow_after: int | None  # likewise
    reporter: protocol.ParentAddress | None = None

    def has_this_process(self) -> bool:
        """Whether this is the process that the command became, with which the job ends."""
        return (self.host, self.pid) == (identity.host(), os.getpid())

    def tell_of_folder(self, folder: Path) -> None:
        """Say that the program tracks a run of its own there."""
        self._notify("folder", folder)

    def wait_for_summary(self, folder: Path | None, has_failed: bool) -> None:
        self._notify("failed end" if has_failed else "end", folder)

    def dismiss_reporter(self) -> None:
        self._notify("never started", None)

    def _notify(self, kind: Kind, folder: Path | None) -> None:
        address = self.reporter
        if address is None or self.host != identity.host():
            return
        notice = Notice(address.secret, kind, None if folder is None else os.fsencode(folder))
        with (
            contextlib.suppress(OSError),
            contextlib.closing(protocol.Socket(address.family)) as connection,
        ):
            connection.settimeout(_PATIENCE)
            connection.connect(address.name)
            connection.sendall(with_length(msgspec.msgpack.encode(notice)))
            if kind.endswith("end"):
                connection.recv(1)  # it hangs up when it is done


@functools.cache
def current() -> Command | None:
    """None unless this process is under the command."""
    text = os.environ.get(COMMAND)
    return None if text is None else from_text(text, Command)
