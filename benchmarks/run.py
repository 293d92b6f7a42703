"""What `asyncmon run` adds to a training step of 20 ms, and to the start of a process.

Two processes run the same loop side by side, one under the command, so that both meet the same
noise. A step's forward pass multiplies matrices for 20 ms, and the CPU time of all else is
compared. That leaves out the model's own jitter, which is more than what is measured, but not the
sampler's signals, which Python handles between two products. The other threads' CPU time is then
added in full, as if the step had to wait for all of it.

Neither process idles, as periodic work and the sampler's budget go by the wall clock. Each figure
covers a second, so that it has its share of what is not done at every step. The target is for a
long run. The first 30 s are shown apart, as the sampler spends more until it has enough samples.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

STEP, STEPS_A_TURN = 0.02, 50
WARM_UP, EARLY, TURNS = 2, 27, 72  # turns
TARGET = 0.015
STARTS, START_TARGET, CHILDREN = 21, 0.1, 1000


def train() -> None:
    import torch

    torch.set_num_threads(1)
    matrix = torch.randn(256, 256)

    class Work(torch.nn.Module):
        seconds = 0.0

        def forward(self, batch: torch.Tensor) -> torch.Tensor:
            enough = Work.seconds + STEP
            while Work.seconds < enough:
                began = time.thread_time()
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


def turn(*processes: "subprocess.Popen[str]") -> list[list[float]]:
    for process in processes:
        print(file=process.stdin, flush=True)
    lines = [process.stdout.readline() for process in processes if process.stdout]
    return [[float(word) for word in line.split()] for line in lines]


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


def time_steps() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        start() as plain,
        start("-m", "asyncmon", "run", "--quiet", "--dir", folder) as tracked,
    ):
        turns = [turn(plain, tracked) for _ in range(TURNS)]
    print(f"asyncmon run on a {STEP * 1e3:.0f} ms step, target under {TARGET:.1%} in a long run:")
    for when, chosen in (("the first 30 s", turns[WARM_UP:EARLY]), ("from then on", turns[EARLY:])):
        own = statistics.mean(ours[0] - theirs[0] for theirs, ours in chosen)
        whole = own + statistics.mean(ours[1] - theirs[1] for theirs, ours in chosen)
        print(f"  {when}: {whole * 1e6:.0f} µs, {whole / STEP:.2%}", end="")
        print(f"; on the training thread {own * 1e6:.0f} µs, {own / STEP:.2%}")
    print(f"  {'met' if whole < TARGET * STEP else 'MISSED'}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "asyncmon", "run", "--quiet", "--dir", folder, __file__, "starts"]
        subprocess.run([sys.executable, *command], check=True)
    time_short_children()
    time_steps()


if __name__ == "__main__":
    parts = {"train": train, "starts": time_starts, "steps": time_steps, "": main}
    parts["".join(sys.argv[1:])]()
