"""Train a digit classifier with a loader, a trainer and an evaluator as concurrent tasks.

They report through asyncmon to structlog, and then the model is benchmarked. Give a path, and the
events also go to a log for `asyncmon report`.
"""

import copy
import sys

import anyio
import torch
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from sklearn.datasets import load_digits
from torch import Tensor, nn

import asyncmon as mon
from asyncmon.bench import ThroughputBenchmark
from asyncmon.sinks import JsonlSink, StructlogSink

Batch = tuple[Tensor, Tensor]
EPOCHS = 8


def split_digits() -> tuple[Batch, Batch]:
    """scikit-learn's copy of the UCI handwritten digits: 1,797 images of 8 x 8 pixels."""
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    images, labels = torch.tensor(pixels / 16).float()[order], torch.tensor(digits)[order]
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


async def load(data: Batch, epochs: ObjectSendStream[list[Batch]]) -> None:
    def shuffle() -> list[Batch]:
        return [(data[0][rows], data[1][rows]) for rows in torch.randperm(len(data[0])).split(32)]

    async with epochs:
        for _ in range(EPOCHS):
            with mon.timer("train/load"):
                batches = await anyio.to_thread.run_sync(shuffle)
            await epochs.send(batches)


async def train(
    model: nn.Module,
    epochs: ObjectReceiveStream[list[Batch]],
    snapshots: ObjectSendStream[tuple[int, nn.Module]],
) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    @mon.timer("train/batch")
    def learn(images: Tensor, labels: Tensor) -> None:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mon.record("train/loss", loss, weight=len(labels))

    async with epochs, snapshots:
        for epoch in range(EPOCHS):
            for batch in await epochs.receive():
                await anyio.to_thread.run_sync(learn, *batch)
            mon.step(epoch, match="train/*")
            await snapshots.send((epoch, copy.deepcopy(model)))


async def evaluate(data: Batch, snapshots: ObjectReceiveStream[tuple[int, nn.Module]]) -> None:
    """It lags behind the trainer, so it ends its own steps."""
    async with snapshots:
        async for epoch, model in snapshots:
            scores = await anyio.to_thread.run_sync(torch.no_grad()(model), data[0])
            mon.record("eval/accuracy", (scores.argmax(1) == data[1]).float().mean())
            mon.step(epoch, match="eval/*")


async def celebrate(event: mon.Event) -> None:
    """An async handler: it could as well save a checkpoint or call a webhook."""
    if event.step == EPOCHS - 1:
        await mon.aemit("train.done", accuracy=round(event.data["eval/accuracy.mean"], 3))


async def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    training, held_out = split_digits()
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    mon.configure(window_size="step")
    mon.get_stat("train/loss", aggregations=[mon.MEAN])
    mon.get_stat("train/load", aggregations=[mon.SUM])
    mon.get_stat("train/batch", aggregations=[mon.Aggregation.P50, mon.Aggregation.P99])
    mon.get_stat("eval/accuracy", aggregations=[mon.MEAN])
    mon.register_event_handler(StructlogSink(), match=["train*", "eval/*"])
    mon.register_event_handler(celebrate, match="eval/accuracy")
    if len(sys.argv) > 1:
        mon.register_event_handler(JsonlSink(sys.argv[1]))

    send_epoch, epochs = anyio.create_memory_object_stream[list[Batch]](1)
    send_snapshot, snapshots = anyio.create_memory_object_stream[tuple[int, nn.Module]](2)
    async with mon.running(), anyio.create_task_group() as tasks:
        tasks.start_soon(load, training, send_epoch)
        tasks.start_soon(train, model, epochs, send_snapshot)
        tasks.start_soon(evaluate, held_out, snapshots)

    bench = ThroughputBenchmark(model.eval(), name="digits")
    bench.add_input(held_out[0])
    for callers in (1, 2):
        with torch.inference_mode():  # safe across this await only as no other task is left
            stats = await bench.abenchmark(num_calling_threads=callers, num_iters=10_000)
        print(f"\nBenchmark with {callers} caller(s), {len(held_out[0])} images a call\n{stats}")


if __name__ == "__main__":
    anyio.run(main)
