"""Train a digit classifier with a loader, a trainer and an evaluator as concurrent tasks.

They report through asyncmon to structlog. Then the model is benchmarked, and the run is diagnosed:
its loader has been made slow. Give a folder to keep the run there, for `asyncmon report`.
"""

import copy
import sys
import tempfile
import time

import anyio
import torch
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from sklearn.datasets import load_digits
from torch import Tensor, nn

import asyncmon as mon
from asyncmon.bench import ThroughputBenchmark
from asyncmon.runs import load
from asyncmon.sinks import StructlogSink

Batch = tuple[Tensor, Tensor]
EPOCHS, BATCHES = 8, 12


def split_digits() -> tuple[Batch, Batch]:
    """scikit-learn's copy of the UCI handwritten digits: 1,797 images of 8 x 8 pixels."""
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    images, labels = torch.tensor(pixels / 16).float()[order], torch.tensor(digits)[order]
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


async def feed(data: Batch, batches: ObjectSendStream[Batch]) -> None:
    @mon.timer("loader/read")
    def read(rows: Tensor) -> Batch:
        time.sleep(0.02)  # planted: a slow disk
        return data[0][rows], data[1][rows]

    async with batches:
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(data[0])).chunk(BATCHES):
                await batches.send(await anyio.to_thread.run_sync(read, rows))


async def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: ObjectReceiveStream[Batch],
    snapshots: ObjectSendStream[tuple[int, nn.Module]],
) -> None:
    def learn(images: Tensor, labels: Tensor) -> None:
        with mon.timer("train/forward"):
            loss = nn.functional.cross_entropy(model(images), labels)
        with mon.timer("train/backward"):
            loss.backward()
        with mon.timer("train/optimizer"):
            optimizer.step()
            optimizer.zero_grad()
        mon.record("train/loss", loss, weight=len(labels))

    async with batches, snapshots:
        for step in range(EPOCHS * BATCHES):
            with mon.timer("train/step"):
                with mon.timer("train/data"):
                    batch = await batches.receive()
                await anyio.to_thread.run_sync(learn, *batch)
            mon.step(step, match=["train/*", "loader/*"])
            if (step + 1) % BATCHES == 0:
                await snapshots.send((step, copy.deepcopy(model)))


async def evaluate(data: Batch, snapshots: ObjectReceiveStream[tuple[int, nn.Module]]) -> None:
    """It lags behind the trainer, so it ends its own steps."""
    async with snapshots:
        async for step, model in snapshots:
            scores = await anyio.to_thread.run_sync(torch.no_grad()(model), data[0])
            mon.record("eval/accuracy", (scores.argmax(1) == data[1]).float().mean())
            mon.step(step, match="eval/*")


async def celebrate(event: mon.Event) -> None:
    """An async handler: it could as well save a checkpoint or call a webhook."""
    if event.step == EPOCHS * BATCHES - 1:
        await mon.aemit("train.done", accuracy=round(event.data["eval/accuracy.mean"], 3))


async def main(folder: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    training, held_out = split_digits()
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    mon.get_stat("eval/accuracy", aggregations=[mon.MEAN])
    mon.register_event_handler(StructlogSink(), match=["train.done", "eval/*"])
    mon.register_event_handler(celebrate, match="eval/accuracy")

    send_batch, batches = anyio.create_memory_object_stream[Batch](4)
    send_snapshot, snapshots = anyio.create_memory_object_stream[tuple[int, nn.Module]](2)
    async with (
        mon.track(folder, name="digits", config={"epochs": EPOCHS}, window_size="step"),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(feed, training, send_batch)
        tasks.start_soon(train, model, optimizer, batches, send_snapshot)
        tasks.start_soon(evaluate, held_out, snapshots)

    bench = ThroughputBenchmark(model.eval(), name="digits")
    bench.add_input(held_out[0])
    for callers in (1, 2):
        with torch.inference_mode():  # safe across this await only as no other task is left
            stats = await bench.abenchmark(num_calling_threads=callers, num_iters=10_000)
        print(f"\nBenchmark with {callers} caller(s), {len(held_out[0])} images a call\n{stats}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_folder = sys.argv[1] if len(sys.argv) > 1 else scratch
        anyio.run(main, run_folder)
        print(f"\n{load(run_folder)}")
