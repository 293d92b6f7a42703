"""What the machine and its cgroups allow this process, and what they count."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_limit(proc: Path = Path("/proc/self")) -> float:
    """In cores."""
    limits: list[float] = [_usable_cores()]
    for folder in _cgroups(proc, "cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(quota / period)
    return min(limits)


def memory_limit(proc: Path = Path("/proc/self")) -> int:
    """In bytes."""
    import psutil  # which a child that only samples its stacks can do without

    limits = [psutil.virtual_memory().total]
    for folder in _cgroups(proc, "memory"):
        limits += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def resident_on_machine(meminfo: Path = Path("/proc/meminfo")) -> int:
    """The bytes that all processes hold, each page once. 0 where the system does not tell."""
    sizes = re.findall(r"^(?:AnonPages|Mapped): +(\d+) kB", _read(meminfo), re.MULTILINE)
    return sum(map(int, sizes)) * 1024


def oom_cgroup(proc: Path = Path("/proc/self")) -> Path | None:
    """The innermost that counts its processes' deaths by the kernel's OOM killer."""
    return next((one for one in _cgroups(proc, "memory") if oom_kills(one) is not None), None)


def oom_kills(cgroup: Path) -> int | None:
    counts = _read(cgroup / "memory.events") or _read(cgroup / "memory.oom_control")
    found = re.search(r"^oom_kill (\d+)", counts, re.MULTILINE)
    return int(found[1]) if found else None


def throttled_seconds(folders: list[Path]) -> float:
    """How long a quota has kept these cgroups from running, at most."""
    seconds = [0.0]
    for folder in folders:
        for kind, amount in re.findall(r"throttled_(usec|time) (\d+)", _read(folder / "cpu.stat")):
            seconds.append(int(amount) / (1e6 if kind == "usec" else 1e9))
    return max(seconds)


def cpu_cgroups(proc: Path = Path("/proc/self")) -> list[Path]:
    return list(_cgroups(proc, "cpu"))


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cgroups(proc: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and those above it, as each one's limit applies."""
    paths = _cgroup_paths(proc, controller)
    for line in _read(proc / "mountinfo").splitlines():
        fields = line.split(" ")
        kind = fields[-3]
        options = fields[-1].split(",")
        has_controller = kind == "cgroup2" or controller in options
        if kind not in paths or not has_controller:
            continue
        # A container may have only its own part of the tree mounted.
        root, mount = map(_unescape, fields[3:5])
        if paths[kind].is_relative_to(root):
            inner = paths[kind].relative_to(root)
            for folder in (inner, *inner.parents):
                yield Path(mount, folder)


def _cgroup_paths(proc: Path, controller: str) -> dict[str, PurePosixPath]:
    """The process's place in each tree of cgroups, by the type of that tree's file system."""
    paths = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)
    return paths


def _numbers(folder: Path, *names: str) -> list[int]:
    """What those of the files that exist hold, without "max" and -1, which mean no limit."""
    words = []
    for name in names:
        words += _read(folder / name).split()
    return [int(word) for word in words if word.isdigit()]


def _unescape(field: str) -> str:
    """A path from mountinfo, which spells a space and the like in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
