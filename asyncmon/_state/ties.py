"""What a quiet process may be waiting for, outside itself: its sockets and its children."""

import contextlib
import ctypes
import os
import socket
import struct
import time

from _asyncmon_hook.cpu_timer import libc
from asyncmon._runtime import identity
from asyncmon._state.format import COMPUTING, Children, Ties

_FILES_A_SECOND = 200
_PROCESSES_A_SECOND = 2
_EVERY = 15.0  # seconds, at most
_TCP_INFO = struct.Struct("B51xI")  # Linux's: the state, and milliseconds since data last came
_INT = struct.Struct("i")
_IPV6_NAME = struct.Struct("!2xH24s")  # a port and an address; an IPv4 name begins alike
_UNIX_NAME = struct.Struct("2x108s")
_FIRST_PASSING_PORT = 32768
_ESTABLISHED = 1
_LISTENING = 10


class TiesWatch:
    """Times are seconds, on any one clock."""

    def __init__(self) -> None:
        self._ties = Ties()
        self._due = 0.0
        self._workers = _ChildrenWatch()
        self._subprocesses = _ChildrenWatch()

    def read(self, now: float, quiet: float) -> Ties:
        """They matter only to a hang, so a busy process does not look for them."""
        if not quiet:
            self._ties = Ties()
        elif now >= self._due:
            files = _open_files()
            self._ties = self._find(files, now, quiet)
            processes = len(self._workers.clocks) + len(self._subprocesses.clocks)
            rationed = max(len(files) / _FILES_A_SECOND, processes / _PROCESSES_A_SECOND)
            self._due = now + max(rationed, min(quiet / 4, _EVERY))
        return self._ties

    def _find(self, files: list[int], now: float, quiet: float) -> Ties:
        sockets = list(filter(None, map(_tcp_state_of, files)))
        silences = [idle / 1000 for state, idle in sockets if state == _ESTABLISHED]
        tcp_ports = sum(state == _LISTENING for state, _ in sockets)
        return Ties(
            ports=tcp_ports + sum(map(_is_udp_server, files)) + sum(map(_is_unix_server, files)),
            silence=0 if libc is None else round(min([quiet, *silences]), 2),
            workers=self._workers.read([worker.pid for worker in identity.workers()], now),
            subprocesses=self._subprocesses.read(identity.subprocesses(), now),
        )


class _ChildrenWatch:
    def __init__(self) -> None:
        self.clocks: dict[int, int | None] = {}
        """Each process's CPU time at the last look, by pid."""
        self._spent = 0.0  # CPU time, with that of their children that have ended
        self._looked = 0.0
        self._still_since = 0.0
        self._quiet_since = 0.0
        self._listen: bool | None = None  # None until it is looked for, which is slow

    def read(self, pids: list[int], now: float) -> Children | None:
        before = self.clocks
        spent_before = self._spent
        passed = now - self._looked
        self.clocks = {pid: _cpu_ns_of(pid) for pid in identity.with_descendants(pids)}
        self._spent = _total(self.clocks) / 1e9 + sum(map(_reaped_seconds_of, self.clocks))
        self._looked = now
        if not pids:
            return None
        is_known = bool(before) and libc is not None
        if not is_known or self._spent - spent_before > COMPUTING * passed:
            self._quiet_since = now
        if not is_known or self.clocks != before or None in before.values():
            self._still_since = now
            self._listen = None
        elif self._listen is None:
            self._listen = any(map(_listens, self.clocks))
        still = round(now - self._still_since, 2)
        return Children(still, round(now - self._quiet_since, 2), bool(self._listen))


def _total(clocks: dict[int, int | None]) -> int:
    return sum(filter(None, clocks.values()))


def _cpu_ns_of(pid: int) -> int | None:
    """By Linux's clock of that process. The figures in /proc go in steps of 10 ms."""
    if libc is not None:
        with contextlib.suppress(OSError):
            return time.clock_gettime_ns(~pid << 3 | 2)
    return None


def _reaped_seconds_of(pid: int) -> float:
    import psutil

    with contextlib.suppress(psutil.Error):
        times = psutil.Process(pid).cpu_times()
        return times.children_user + times.children_system
    return 0.0


def _listens(pid: int) -> bool:
    """Also if we may not know."""
    import psutil

    try:
        connections = psutil.Process(pid).net_connections("all")
    except (psutil.Error, OSError):
        return True
    addresses: list[object] = [
        connection.laddr for connection in connections if not connection.raddr
    ]
    return any(type(address) is not str or _is_programs_path(address) for address in addresses)


def _is_programs_path(path: str) -> bool:
    """Of a Unix socket. Ours are no files, and `multiprocessing` has its own folder for them."""
    return path[:1] not in ("", "@") and "/pymp-" not in path


def _open_files() -> list[int]:
    return [] if libc is None else list(map(int, os.listdir("/proc/self/fd")))


def _tcp_state_of(descriptor: int) -> tuple[int, ...] | None:
    return _option_of(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO)


def _is_udp_server(descriptor: int) -> bool:
    """A client has a peer or, once it has sent something, any address and a high port."""
    protocol = _option_of(descriptor, socket.SOL_SOCKET, socket.SO_PROTOCOL, _INT)
    if protocol != (socket.IPPROTO_UDP,):
        return False
    name = ctypes.create_string_buffer(_IPV6_NAME.size)
    size = ctypes.c_uint(_IPV6_NAME.size)
    if not libc.getpeername(descriptor, name, ctypes.byref(size)):
        return False
    libc.getsockname(descriptor, name, ctypes.byref(size))
    port, address = _IPV6_NAME.unpack(name.raw)
    return bool(any(address) or 0 < port < _FIRST_PASSING_PORT)


def _is_unix_server(descriptor: int) -> bool:
    for option, wanted in ((socket.SO_ACCEPTCONN, 1), (socket.SO_DOMAIN, socket.AF_UNIX)):
        if _option_of(descriptor, socket.SOL_SOCKET, option, _INT) != (wanted,):
            return False
    name = ctypes.create_string_buffer(_UNIX_NAME.size)
    libc.getsockname(descriptor, name, ctypes.byref(ctypes.c_uint(_UNIX_NAME.size)))
    [path] = _UNIX_NAME.unpack(name.raw)
    return _is_programs_path(os.fsdecode(path.partition(b"\0")[0]))


def _option_of(
    descriptor: int, level: int, name: int, layout: struct.Struct
) -> tuple[int, ...] | None:
    """Through libc, as a Python socket around the program's descriptor might change its mode."""
    answer = ctypes.create_string_buffer(layout.size)
    size = ctypes.c_uint(layout.size)
    if libc.getsockopt(descriptor, level, name, answer, ctypes.byref(size)):
        return None
    return layout.unpack(answer.raw)
