"""Telling processes apart, and whether another one still runs."""

import contextlib
import functools
import os
import socket
from pathlib import Path

import psutil

from asyncmon._runtime.lifecycle import at_fork

_token = os.urandom(8).hex()


def process_token() -> str:
    """Unlike a pid, no other process ever has it."""
    return _token


@functools.cache
def pid_space() -> str:
    """Equal in processes that can see each other's pids: the same machine and container."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # only Linux has these
        parts += Path("/proc/sys/kernel/random/boot_id").read_text().split()
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


class LocalProcess:
    """A process in this `pid_space`. A later one that gets its pid is not taken for it."""

    def __init__(self, pid: int) -> None:
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)

    def is_alive(self) -> bool:
        process = self._process
        try:
            return bool(process and process.is_running() and process.status() != "zombie")
        except psutil.Error:
            return False


def _after_fork() -> None:
    global _token
    _token = os.urandom(8).hex()
    pid_space.cache_clear()


at_fork(after_in_child=_after_fork)
