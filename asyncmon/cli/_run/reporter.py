"""The process that prints a job's summary.

The command itself becomes the program, which need not be Python, and may be killed. So a process
beside it, which is no child of it, waits for its end. A Python program asks for the summary as it
exits and waits for it, so that the shell's prompt comes afterwards.
"""

import contextlib
import hmac
import os
import signal
import socket
import sys
from pathlib import Path

import msgspec

from asyncmon._runtime.identity import LocalProcess
from asyncmon._tracking.command import Command, Notice
from asyncmon.cli._run import summary
from asyncmon.remote._messages import MessageReader
from asyncmon.remote._workers import protocol

_LOOK_EVERY = 0.1  # seconds, at whether the program is still there
_PATIENCE = 1.0  # seconds for a notice, once its sender has connected
_LONGEST_NOTICE = 2**16


def start(command: Command) -> protocol.ParentAddress:
    """Start it, and return where it listens."""
    listener, address = protocol.listen()
    program = LocalProcess(command.pid)
    if between := os.fork():
        listener.close()
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(between, 0)
        return address
    try:
        _stand_aside(listener.fileno())
        if not os.fork():
            _report(command, program, socket.socket(fileno=listener.detach()), address.secret)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _stand_aside(listener: int) -> None:
    """Outlive the signals that are meant for the job, and hold none of its files but stderr."""
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler sends these to every process
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    os.closerange(3, listener)
    # The reader is yet to be imported, and the user's folder may have a `statistics.py`.
    sys.path[:] = [folder for folder in sys.path if folder not in ("", os.getcwd())]


def _report(
    command: Command, program: LocalProcess, listener: socket.socket, secret: bytes
) -> None:
    listener.settimeout(_LOOK_EVERY)
    told: Path | None = None
    while True:
        is_over = not program.is_alive()  # asked first, so that no notice is missed
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            if is_over:
                summary.tell(command, told)
                return
            continue
        with connection:
            notice = _notice_from(connection)
            if notice is None or not hmac.compare_digest(notice.secret, secret):
                continue
            if notice.folder is not None:
                told = Path(os.fsdecode(notice.folder))
            if notice.kind.endswith("end"):
                summary.tell(command, told, has_failed=notice.kind == "failed end")
            if notice.kind != "folder":
                return


def _notice_from(connection: socket.socket) -> Notice | None:
    reader = MessageReader()
    connection.settimeout(_PATIENCE)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        while reader.held < _LONGEST_NOTICE and (data := connection.recv(_LONGEST_NOTICE)):
            for message in reader.feed(data):
                return msgspec.msgpack.decode(message, type=Notice)
    return None
