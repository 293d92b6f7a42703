"""What a state tells besides stacks: memory, ties to the outside, and the collective under way."""

import ctypes
import os
import socket
import struct
from collections import deque

from _asyncmon_hook.cpu_timer import libc
from asyncmon._probes.resources import limits
from asyncmon._runtime import identity
from asyncmon._state.format import BEAT, Collective, Memory, Ties
from asyncmon._torch import distributed

_REMEMBERED = 10  # readings of the memory
_LIMIT_EVERY = 60.0  # seconds
_KILLS_EVERY = 5.0
_FILES_A_SECOND = 200
_TIES_EVERY = 15.0  # seconds, at most
_RECORDER_EVERY = 60.0  # seconds; reading all its entries takes up to 0.1 s
_TCP_INFO = struct.Struct("B51xI")  # Linux's: the state, and milliseconds since data last came
_INT = struct.Struct("i")
_IPV6_NAME = struct.Struct("!2xH24s")  # a port and an address; an IPv4 name begins alike
_FIRST_PASSING_PORT = 32768
_ESTABLISHED = 1
_LISTENING = 10


class MemoryWatch:
    def __init__(self) -> None:
        import psutil  # which a brief child can do without

        self._process = psutil.Process()
        self._readings: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED)
        self._cgroup = limits.oom_cgroup()
        self._limit = 0
        self._limit_due = 0.0
        self._kills = 0
        self._kills_due = 0.0

    def read(self, now: float, is_last: bool) -> Memory:
        if self._cgroup is not None and (is_last or now >= self._kills_due):
            self._kills = limits.oom_kills(self._cgroup) or 0
            self._kills_due = now + _KILLS_EVERY
        if now >= self._limit_due:
            self._limit = limits.memory_limit()
            self._limit_due = now + _LIMIT_EVERY
        used = self._process.memory_info().rss
        self._readings.append((now, used))
        then, earlier = self._readings[0]
        cgroup = None if self._cgroup is None else str(self._cgroup)
        return Memory(used, self._limit, earlier, round(now - then, 2), cgroup, self._kills)


class TiesWatch:
    def __init__(self) -> None:
        self._ties = Ties()
        self._due = 0.0

    def read(self, now: float, quiet: float) -> Ties:
        """They matter only to a hang, so a busy process does not look for them."""
        if not quiet:
            self._ties = Ties()
        elif now >= self._due:
            files = _open_files()
            self._ties = _find_ties(files, quiet)
            self._due = now + max(len(files) / _FILES_A_SECOND, min(quiet / 4, _TIES_EVERY))
        return self._ties


def _find_ties(files: list[int], quiet: float) -> Ties:
    sockets = list(filter(None, map(_tcp_state_of, files)))
    silences = [idle / 1000 for state, idle in sockets if state == _ESTABLISHED]
    listens = any(state == _LISTENING for state, _ in sockets)
    return Ties(
        listens=listens or any(map(_is_udp_server, files)),
        silence=0 if libc is None else round(min([quiet, *silences]), 2),
        has_workers=bool(identity.workers()),
        has_subprocess=identity.has_subprocess(),
    )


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


def _option_of(
    descriptor: int, level: int, name: int, layout: struct.Struct
) -> tuple[int, ...] | None:
    """Through libc, as a Python socket around the program's descriptor might change its mode."""
    answer = ctypes.create_string_buffer(layout.size)
    size = ctypes.c_uint(layout.size)
    if libc.getsockopt(descriptor, level, name, answer, ctypes.byref(size)):
        return None
    return layout.unpack(answer.raw)


class CollectiveWatch:
    """The collective that a rank waits for, by torch's flight recorder."""

    def __init__(self) -> None:
        self._unfinished: tuple[int, bool] | None = None
        self._since = 0.0
        self._name: str | None = None  # None until the recorder's entries have confirmed it
        self._is_checked = False
        self._check_due = 0.0

    def read(self, now: float, has_moved: bool) -> Collective | None:
        is_in_question = not has_moved and identity.process_group() is not None
        unfinished = distributed.unfinished_collective() if is_in_question else None
        if unfinished is None or unfinished != self._unfinished:
            self._unfinished = unfinished
            self._since = now
            self._name = None
            self._is_checked = False
            return None
        number, is_on_gpu = unfinished
        if is_on_gpu:  # to list its entries, the recorder would call the driver from our thread
            self._name = ""
        elif not self._is_checked and now >= self._check_due:
            self._name = distributed.name_of_unfinished()
            self._is_checked = True
            self._check_due = now + _RECORDER_EVERY
        if self._name is None:
            return None
        return Collective(self._name, number, round(now - self._since + BEAT, 2))
