"""`watch_resources`: entering and leaving it."""

import os
from typing import Self

import anyio

from asyncmon._bus import Bus, core_of
from asyncmon._core import Core
from asyncmon._probes.resources.sampler import Sampler, sampler_of
from asyncmon._runtime.checks import Duration, check_duration

_PATIENCE = 5.0  # seconds for the first and the last reading, which a stuck driver can hold up


def watch_resources(interval: Duration = 1.0, *, bus: Bus | None = None) -> "ResourceWatch":
    """Record CPU, memory and GPU use every `interval` seconds. Use `with` or `async with`.

    The gauges are `process/cpu` and `process/cpu_limit` in cores, `process/memory` and
    `process/memory_limit` in bytes, `process/threads` and `process/open_files`. Child processes
    are included. The counter `process/gc_time` has this process's seconds of garbage collection.
    Each GPU that torch uses has `gpu/memory`, `gpu/memory_reserved`, `gpu/memory_limit` and, with
    nvidia-ml-py, `gpu/utilization` from 0 to 1. A window is five intervals long.

    Blocks that overlap on one bus share their readings. Raises `ValueError` for an interval
    under 1 ms.
    """
    return ResourceWatch(core_of(bus), check_duration(interval, "interval"))


class ResourceWatch:
    def __init__(self, core: Core, interval: int) -> None:
        self._core, self._interval = core, interval
        self._entries: list[tuple[Sampler, object, int]] = []

    def __enter__(self) -> Self:
        try:
            self._start().jobs.wait(_PATIENCE)
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        if (sampler := self._stop()) is not None:
            sampler.jobs.wait(_PATIENCE)

    async def __aenter__(self) -> Self:
        try:
            await self._start().jobs.until_done(_PATIENCE)
        except BaseException:
            self._stop()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if (sampler := self._stop()) is not None:
            with anyio.CancelScope(shield=True):  # a cancelled run gets its last windows too
                await sampler.jobs.until_done(_PATIENCE)

    def _start(self) -> Sampler:
        sampler, token = sampler_of(self._core), object()
        self._entries.append((sampler, token, os.getpid()))
        sampler.add(token, self._interval)
        return sampler

    def _stop(self) -> Sampler | None:
        if not self._entries:
            return None
        sampler, token, pid = entry = self._entries[-1]
        is_ours = pid == os.getpid()  # else the block was the parent's
        if is_ours:
            sampler.remove(token)
        self._entries.remove(entry)  # last, so that it can be left again after Ctrl-C
        return sampler if is_ours else None
