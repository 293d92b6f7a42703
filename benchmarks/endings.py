"""Whether the first finding names the right process and line, and what a state costs.

    python benchmarks/endings.py [alone] [ranks] [cost] [reading] [--only WAY...] [--verbose]

`alone` and `ranks` run each way of `programs/endings.py` under `asyncmon run`: in one process, and
in one of four gloo ranks. What is still there after 8 s gets SIGTERM.
`cost`: the CPU time that keeping a state adds to a process.
`reading`: the states of 1,024 simulated ranks on other hosts, one of which is stuck.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from asyncmon import runs

PROGRAM = Path(__file__).with_name("programs") / "endings.py"
TORCHRUN = Path(__file__).parents[1] / "tests" / "tracking" / "loopback_torchrun.py"
ODD_RANK = 2
PATIENCE = 8
# A way whose line is in a function that it calls.
LINE_IN = {
    "segfault_in_loader": "read_sample",
    "stuck_loader": "fetch_sample",
    "crash_in_pool": "convert",
}
HEALTHY = ("long_evaluation", "slow_download", "idle_server", "idle_threaded_server")


def marks() -> dict[str, tuple[str, int]]:
    """By way, the code of its first finding, and its line."""
    found = {}
    function = ""
    for number, text in enumerate(PROGRAM.read_text().splitlines(), 1):
        if definition := re.match(r"def (\w+)", text):
            function = definition[1]
        if mark := re.search(r"  # (\w+)$", text):
            found[function] = mark[1], number
    ways = {function: way for way, function in LINE_IN.items()}
    return {ways.get(function, function): mark for function, mark in found.items()}


def start(way: str, folder: Path, has_ranks: bool) -> subprocess.Popen[str]:
    launcher = [sys.executable, str(TORCHRUN), "--nproc-per-node=4"] if has_ranks else []
    command = [sys.executable, "-m", "asyncmon", "run", "--quiet", f"--dir={folder}"]
    return subprocess.Popen(
        [*command, *launcher, str(PROGRAM), way],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )


def run_way(way: str, folder: Path, has_ranks: bool) -> runs.Run:
    with start(way, folder, has_ranks) as job:
        try:
            assert job.stdout is not None
            job.stdout.readline()
            imports_torch = "loader" in way and not has_ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(PATIENCE * (2 if imports_torch else 1))
            job.terminate()
            job.wait(60)
            return runs.load(folder)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def is_right(way: str, run: runs.Run, has_ranks: bool) -> bool:
    if way in HEALTHY:
        return [finding.code for finding in run.findings] == ["terminated"]
    first = run.findings[0] if run.findings else None
    rank = ODD_RANK if has_ranks else None
    expected = (*marks()[way], str(PROGRAM), rank)
    return first is not None and (first.code, first.line, first.file, first.rank) == expected


def try_ways(ways: list[str], has_ranks: bool, is_verbose: bool) -> bool:
    results = []
    for way in ways:
        if has_ranks and way.startswith("idle"):  # the others would wait for that rank for ever
            continue
        with tempfile.TemporaryDirectory() as folder:
            run = run_way(way, Path(folder), has_ranks)
        results.append(is_right(way, run, has_ranks))
        print(f"{way}{', rank 2 of 4' if has_ranks else ''}: {'ok' if results[-1] else 'MISSED'}")
        if is_verbose or not results[-1]:
            print(f"    {run.to_dict()['ending']}", *run.findings, sep="\n    ", flush=True)
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--only", nargs="+", default=[*marks(), *HEALTHY])
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    parts = {
        "alone": lambda: try_ways(options.only, False, options.verbose),
        "ranks": lambda: try_ways(options.only, True, options.verbose),
    }
    are_met = [parts[name]() for name in options.parts or parts]
    sys.exit(not all(are_met))


if __name__ == "__main__":
    main()
