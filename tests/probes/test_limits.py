"""A container's limits, from files laid out as the kernel does."""

import os

import psutil
import pytest

from asyncmon._probes.resources.limits import cpu_limit, memory_limit

MIB = 2**20
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def limits(tmp_path):
    """`mounts` are (root, folder, type, options). It returns the cores and the bytes."""

    def read(cgroup, mounts, files):
        base = str(tmp_path / "sys fs").replace(" ", r"\040")
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"] + [
            f"30 22 0:26 {root} {base}/{folder} ro shared:9 - {kind} cgroup {options}"
            for root, folder, kind, options in mounts
        ]
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        (tmp_path / "cgroup").write_text(cgroup)
        for name, text in files.items():
            (file := tmp_path / "sys fs" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")
        return cpu_limit(tmp_path), memory_limit(tmp_path)

    return read


def test_v2_in_a_container(limits):
    files = {"v2/cpu.max": "50000 100000", "v2/memory.max": 64 * MIB}
    assert limits("0::/\n", [("/", "v2", "cgroup2", "rw")], files) == (0.5, 64 * MIB)


def test_the_tightest_limit_above_the_process_holds(limits):
    files = {
        "v2/job/cpu.max": "25000 100000",
        "v2/job/memory.max": 64 * MIB,
        "v2/job/step:0/cpu.max": "max 100000",
        "v2/job/step:0/memory.max": 128 * MIB,
        "v2/other/memory.max": MIB,
    }
    assert limits("0::/job/step:0\n", [("/", "v2", "cgroup2", "rw")], files) == (0.25, 64 * MIB)


def test_v1_with_only_the_containers_part_mounted(limits):
    cgroup = "5:cpuset:/\n4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/\n"
    mounts = [
        ("/", "cpuset", "cgroup", "rw,cpuset"),
        ("/docker/a", "memory", "cgroup", "rw,memory"),
        ("/docker/a", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    files = {
        "cpu/cpu.cfs_quota_us": 75000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 64 * MIB,
    }
    assert limits(cgroup, mounts, files) == (0.75, 64 * MIB)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="there is no affinity")
def test_without_limits_they_are_the_machines(limits, tmp_path):
    machine = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
    assert (cpu_limit(tmp_path), memory_limit(tmp_path)) == machine  # as where there is no /proc
    files = {
        "v1/cpu.cfs_quota_us": -1,
        "v1/cpu.cfs_period_us": 100000,
        "v1/memory.limit_in_bytes": V1_UNLIMITED,
    }
    assert limits("1:cpu,memory:/\n", [("/", "v1", "cgroup", "rw,cpu,memory")], files) == machine
