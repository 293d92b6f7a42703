"""`watch_resources`: entering and leaving it."""

import os
from typing import NamedTuple, Self

from asyncmon._bus import Bus, core_of
from asyncmon._core import Core
from asyncmon._probes.resources.sampler import ResourceSampler, sampler_of
from asyncmon._runtime.checks import Duration, check_duration
from asyncmon._runtime.late import anyio

_PATIENCE = 5.0  # seconds for the first and the last reading, which a stuck driver can hold up


def watch_resources(interval: Duration = 1.0, *, bus: Bus | None = None) -> "ResourceWatch":
    """Record CPU, memory and GPU use every `interval` seconds. Use `with` or `async with`.

    The gauges are `process/cpu` and `process/cpu_limit` in cores, `process/memory` and
    `process/memory_limit` in bytes, `process/threads` and `process/open_files`. Child processes
    are included, and `process/children` counts them once there has been one. If
    `process/memory` may be too low, `process/memory_unmeasured` says by how much. The counter
    `process/gc_time` has this process's seconds of garbage collection.
    Each GPU that torch uses has `gpu/memory`, `gpu/memory_reserved`, `gpu/memory_limit` and, with
    nvidia-ml-py, `gpu/utilization` from 0 to 1. A window is five intervals long.

    Blocks that overlap on one bus share their readings. Raises `ValueError` for an interval
    under 1 ms.
    """
    return ResourceWatch(core_of(bus), check_duration(interval, "interval"))


class _WatchEntry(NamedTuple):
    """One `with` block. A watch may be entered again before it is left."""

    sampler: ResourceSampler
    token: object  # which the sampler knows the block by
    pid: int


class ResourceWatch:
    """What `watch_resources()` returns."""

    def __init__(self, core: Core, interval: int, only_gpus: bool = False) -> None:
        self._core = core
        self._interval = interval  # in nanoseconds
        self._only_gpus = only_gpus
        self._entries: list[_WatchEntry] = []

    def __enter__(self) -> Self:
        try:
            self._start().jobs.wait(_PATIENCE)
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        sampler = self._stop()
        if sampler is not None:
            sampler.jobs.wait(_PATIENCE)

    async def __aenter__(self) -> Self:
        try:
            await self._start().jobs.until_done(_PATIENCE)
        except BaseException:
            self._stop()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        sampler = self._stop()
        if sampler is not None:
            with anyio.CancelScope(shield=True):  # a cancelled run gets its last windows too
                await sampler.jobs.until_done(_PATIENCE)

    def _start(self) -> ResourceSampler:
        entry = _WatchEntry(sampler_of(self._core), object(), os.getpid())
        self._entries.append(entry)
        entry.sampler.add(entry.token, self._interval, self._only_gpus)
        return entry.sampler

    def _stop(self) -> ResourceSampler | None:
        """Leave the innermost block, and return the sampler whose last reading to wait for."""
        if not self._entries:
            return None
        entry = self._entries[-1]
        is_ours = entry.pid == os.getpid()  # else the block was the parent's
        if is_ours:
            entry.sampler.remove(entry.token)
        self._entries.remove(entry)  # last, so that it can be left again after Ctrl-C
        return entry.sampler if is_ours else None
