"""How much CPU and memory this process may use: the machine's, or less under a cgroup."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil


def cpu_limit(proc: Path = Path("/proc/self")) -> float:
    """In cores."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits: list[float] = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for folder in _cgroups(proc, "cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(quota / period)
    return min(limits)


def memory_limit(proc: Path = Path("/proc/self")) -> int:
    """In bytes."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups(proc, "memory"):
        limits += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def _cgroups(proc: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and those above it, as each one's limit applies."""
    paths = {}  # by the type of file system
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(proc / "mountinfo").splitlines():
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            # A container may have only its own part of the tree mounted.
            root, mount = map(_unescape, fields[3:5])
            if paths[kind].is_relative_to(root):
                inner = paths[kind].relative_to(root)
                yield from (Path(mount, each) for each in (inner, *inner.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """What those of the files that exist hold, without "max" and -1, which mean no limit."""
    return [int(word) for name in names for word in _read(folder / name).split() if word.isdigit()]


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
