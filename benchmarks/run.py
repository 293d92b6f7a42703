"""What `asyncmon run` adds to a training step of 20 ms, and to the start of a process.

Two processes run the same loop, one under the command. They take turns, a few steps each, so that
both meet the same noise. A step's forward pass spins until its 20 ms are over, and the CPU time of
the rest is compared. That leaves out the model's own jitter, which is more than what is measured.
The other threads' CPU time is then added in full, as if the step had to wait for all of it.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

STEP, STEPS_A_TURN, TURNS = 0.02, 10, 40
TARGET = 0.01
STARTS, START_TARGET, CHILDREN = 21, 0.1, 1000


def train() -> None:
    import torch

    torch.set_num_threads(1)
    matrix = torch.randn(256, 256)

    class Work(torch.nn.Module):
        seconds = 0.0

        def forward(self, batch: torch.Tensor) -> torch.Tensor:
            began = time.thread_time()
            while time.thread_time() - began < STEP:
                matrix @ matrix  # which also leaves the caches cold, as a real step does
            Work.seconds += time.thread_time() - began
            return batch

    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)), Work())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batches = iter(torch.utils.data.DataLoader(torch.randn(STEPS_A_TURN * TURNS * 4, 8), 4))
    for _ in sys.stdin:
        Work.seconds = 0.0
        began, others = time.thread_time(), time.process_time() - time.thread_time()
        for _ in range(STEPS_A_TURN):
            model(next(batches)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        rest = time.thread_time() - began - Work.seconds
        others = time.process_time() - time.thread_time() - others
        print(rest / STEPS_A_TURN, others / STEPS_A_TURN, flush=True)


def turn(process: "subprocess.Popen[str]") -> list[float]:
    assert process.stdin
    assert process.stdout
    print(file=process.stdin, flush=True)
    return [float(word) for word in process.stdout.readline().split()]


def start(*before: str) -> "subprocess.Popen[str]":
    command = [sys.executable, *before, __file__, "train"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def time_starts() -> None:
    """Under the command: the time to a Python's first line, with and without the hook, in turns."""
    child = dict(os.environ)
    first = {name: value for name, value in child.items() if name != "ASYNCMON_PARENT"}
    bare = {name: value for name, value in first.items() if not name.startswith("ASYNCMON_")}
    del bare["PYTHONPATH"]

    line = "import time; print(time.monotonic())"
    spawning = (
        "import multiprocessing, time; began = time.monotonic(); "
        "print(multiprocessing.get_context('spawn').Pool(1).apply(time.monotonic) - began)"
    )

    def start_up(environment: dict[str, str], code: str) -> float:
        began = time.monotonic()
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
        return float(printed) if code == spawning else float(printed) - began

    cases = {
        "a job's first Python": (first, line),
        "a child": (child, line),
        "a spawned worker": (child, spawning),
    }
    print("Start-up, target under 100 ms more than Python's own:")
    for what, (environment, code) in cases.items():
        rounds = [(start_up(bare, code), start_up(environment, code)) for _ in range(STARTS)]
        plain, seconds = map(statistics.median, zip(*rounds, strict=True))
        verdict = "met" if seconds - plain < START_TARGET else "MISSED"
        times = f"{seconds * 1e3:.0f} ms for {plain * 1e3:.0f}"
        print(f"  {what}: {times}, {seconds / plain:.1f}× ({verdict})")


def count(number: int) -> None:
    import asyncmon

    asyncmon.counter("children").inc()


def time_short_children() -> None:
    import multiprocessing

    import asyncmon
    from asyncmon.runs import load

    def seconds_each() -> float:
        began = time.monotonic()
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            pool.map(count, range(CHILDREN), chunksize=1)
        return (time.monotonic() - began) / CHILDREN

    bare = seconds_each()
    with tempfile.TemporaryDirectory() as folder:
        with asyncmon.track(folder):
            tracked = seconds_each()
        counted = load(folder).summary("children").sum
        print(f"{CHILDREN} forked children that each count once, inside track:")
        print(f"  {tracked * 1e3:.1f} ms each, {tracked / bare:.1f}× those outside")
        print(f"  {counted:.0f} counted, in {len(os.listdir(folder))} files")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "asyncmon", "run", "--quiet", "--dir", folder, __file__, "starts"]
        subprocess.run([sys.executable, *command], check=True)
    time_short_children()
    with (
        tempfile.TemporaryDirectory() as folder,
        start() as plain,
        start("-m", "asyncmon", "run", "--quiet", "--dir", folder) as tracked,
    ):
        turns = [(turn(plain), turn(tracked)) for _ in range(TURNS)][6:]  # less the warm-up
    own = statistics.median(ours[0] - theirs[0] for theirs, ours in turns)
    others = statistics.mean(ours[1] - theirs[1] for theirs, ours in turns)
    print(f"asyncmon run on a {STEP * 1e3:.0f} ms step, target under {TARGET:.0%}:")
    for what, seconds in (("the training thread", own), ("all threads", own + others)):
        verdict = "met" if seconds < TARGET * STEP else "MISSED"
        print(f"  {what}: {seconds * 1e6:.0f} µs, {seconds / STEP:.2%} ({verdict})")


if __name__ == "__main__":
    {"train": train, "starts": time_starts, "": main}["".join(sys.argv[1:])]()
