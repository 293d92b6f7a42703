"""Profile four threads that train one model in lockstep, and write a Chrome trace.

python examples/profile_threads.py [trace.json]
"""

import sys

import torch
from torch.profiler import schedule

import asyncmon
from asyncmon.bench import ProfilerEventHandler, profile, start_threads

THREADS, ITERATIONS = 4, 6


class Trainer(ProfilerEventHandler):
    def __init__(self, trace_path: str) -> None:
        self.model = torch.nn.Sequential(
            torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.profiler = profile(
            schedule=schedule(wait=1, warmup=1, active=3, repeat=1),
            on_trace_ready=lambda done: done.export_chrome_trace(trace_path),
            record_shapes=True,
        )

    def on_iteration_start(self, iteration: int) -> None:
        # The other threads are parked, so this is also the place to update the shared weights.
        if iteration == 0:
            self.profiler.start()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.profiler.step()

    def emulate_training(self, iteration: int, thread_id: int) -> None:
        batch = torch.randn(4096 if thread_id == 2 else 256, 256)  # Thread 2 is the straggler.
        target = batch.mean(dim=1, keepdim=True)
        torch.nn.functional.mse_loss(self.model(batch), target).backward()


def show(event: asyncmon.Event) -> None:
    line = "iteration {iteration}: {duration:.4f} s, slowest thread {slowest_thread}, "
    print((line + "{barrier_wait:.4f} s spent waiting").format_map(event.data))


def main(trace_path: str = "trace.json") -> None:
    trainer = Trainer(trace_path)
    with asyncmon.register_event_handler(show, match="bench.iteration"):
        start_threads(trainer, THREADS, ITERATIONS)
    print(trainer.profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=5))
    print(f"Open {trace_path} in Perfetto or chrome://tracing.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
