"""Whether the first finding names the right process and line, and what a state costs.

    python benchmarks/endings.py [alone] [ranks] [cost] [reading] [--only WAY...] [--verbose]

`alone` and `ranks` run each way of `programs/endings.py` under `asyncmon run`: in one process, and
in one of four gloo ranks. What is still there gets SIGTERM: a trouble once it has been quiet for
8 s, and any other after 8 s.
`cost`: the CPU time that keeping a state adds to a process.
`reading`: the states of 1,024 simulated ranks on other hosts, one of which is stuck.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import re
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.synchronize import Event
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from asyncmon import runs
from tests.endings.ranks import IN_ALL_REDUCE, IN_READ, Ranks
from tests.runs.real import codes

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
HEALTHY = re.findall(r"^def (\w+)", PROGRAM.read_text().partition("# No trouble")[2], re.MULTILINE)
HEALTHY.remove("main")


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


def quiet_in(folder: Path) -> float:
    """For how long all have been, with some line still. On a busy machine, that may begin late."""
    try:
        states = [json.loads(path.read_bytes()) for path in folder.glob(".*.state")]
    except (OSError, ValueError):  # one is being written, or has a crash
        return 0
    mains = [state for state in states if state["parent"] is None or state["rank"] is not None]
    positions = [position for state in states for position in state["positions"]]
    stills = [still for _, _, _, still, lines, *_ in positions if any(line[4] for line in lines)]
    return min([max(stills, default=0), *(state["quiet"] for state in mains)])


def run_way(way: str, folder: Path, has_ranks: bool, patience: float = PATIENCE) -> runs.Run:
    with start(way, folder, has_ranks) as job:
        try:
            assert job.stdout is not None
            job.stdout.readline()
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(patience if way in HEALTHY else 1)
            deadline = time.monotonic() + 60
            while way not in HEALTHY and job.poll() is None and time.monotonic() < deadline:
                if quiet_in(folder) >= PATIENCE:
                    break
                time.sleep(0.3)
            job.terminate()
            job.wait(60)
            return runs.load(folder)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def is_right(way: str, run: runs.Run, has_ranks: bool) -> bool:
    if way in HEALTHY:
        return codes(run) == ["terminated"]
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


KEEPING = """
import _thread, asyncio, itertools, sys, time
import asyncmon
from asyncmon._tracking import keeper

async def work(seconds):
    while True:
        await asyncio.sleep(seconds)

async def serve(tasks, seconds):
    held = [asyncio.create_task(work(seconds)) for _ in range(tasks)]
    await asyncio.sleep(70)

def train():
    import torch
    model = torch.nn.TransformerEncoderLayer(64, 4, 128)
    ends = time.monotonic() + 70
    while time.monotonic() < ends:
        model(torch.ones(32, 8, 64)).sum().backward()

def timed(self, beat=keeper.Keeper._beat):
    beat(self)
    marks.append((_thread.get_ident(), time.monotonic(), time.thread_time()))

marks = []
keeper.Keeper._beat = timed
with asyncmon.track(sys.argv[1], stall_after=600, resource_interval=None, sample_interval=None):
    eval(sys.argv[2])
pairs = [(one, later) for one, later in itertools.pairwise(marks[30:]) if one[0] == later[0]]
seconds, cpu = (sum(later[index] - one[index] for one, later in pairs) for index in (1, 2))
print(cpu / seconds)
"""
LOADS = {
    "a sleep": "time.sleep(70)",
    "10 busy tasks": "asyncio.run(serve(10, 0.01))",
    "500 busy tasks": "asyncio.run(serve(500, 0.5))",
    "10,000 tasks": "asyncio.run(serve(10_000, 3600))",
    "training a small transformer": "train()",
}


def measure_cost() -> bool:
    """All the CPU time of the thread that keeps the state, from its 30th second on."""
    shares = []
    for name, load in LOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            words = [sys.executable, "-c", KEEPING, folder, load]
            shares.append(float(subprocess.check_output(words)))
        print(f"{name}: {shares[-1]:.2%} of a core {'ok' if shares[-1] < 0.002 else 'MISSED'}")
    return max(shares) < 0.002


def keep_states(folder: Path, skew: int, is_ready: Event) -> None:
    """It stands for all the ranks, so their writing takes a core that a reader would have."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    ranks = Ranks(folder, [IN_READ if rank == 5 else IN_ALL_REDUCE for rank in range(1024)], skew)
    ranks.lock(ranks.states)
    is_ready.set()
    while True:
        began = time.monotonic()
        for rank in ranks.states:
            ranks.write(rank)
        time.sleep(max(began + 1 - time.monotonic(), 0))


def measure_reading() -> bool:
    are_met = []
    for skew in (0, 3600):
        with tempfile.TemporaryDirectory() as folder:
            is_ready = multiprocessing.Event()
            job = multiprocessing.Process(target=keep_states, args=(Path(folder), skew, is_ready))
            job.start()
            is_ready.wait()
            times = []
            for _ in range(5):
                time.sleep(random.random())
                began = time.perf_counter()
                report = runs.load(folder).to_dict()
                times.append(time.perf_counter() - began)
            began = time.perf_counter()
            for file in Path(folder).glob(".*.state"):
                with contextlib.suppress(ValueError):
                    json.loads(file.read_bytes())
            bare = time.perf_counter() - began
            job.kill()
            job.join()
        is_named = [(one["code"], one["rank"]) for one in report["findings"]] == [("hang", 5)]
        are_met.append(max(times) < 2 and is_named)
        print(
            f"1,024 ranks, clocks {skew} s apart: {statistics.median(times):.2f} s, at most "
            f"{max(times):.2f} s, {statistics.median(times) / bare:.0f}x json.loads of the states, "
            f"{len(report['now'])} rows {'ok' if are_met[-1] else 'MISSED'}"
        )
    return all(are_met)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--only", nargs="+", default=[*marks(), *HEALTHY])
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    parts = {
        "alone": lambda: try_ways(options.only, False, options.verbose),
        "ranks": lambda: try_ways(options.only, True, options.verbose),
        "cost": measure_cost,
        "reading": measure_reading,
    }
    are_met = [parts[name]() for name in options.parts or parts]
    sys.exit(not all(are_met))


if __name__ == "__main__":
    main()
