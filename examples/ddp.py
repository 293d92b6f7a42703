"""Data-parallel training in which rank 0 logs the stats of all ranks and their loader workers.

Run it with `torchrun --nproc-per-node 2 examples/ddp.py`, and then `asyncmon report runs/ddp`.
"""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import asyncmon as mon
from asyncmon.training import worker_initializer


class Points(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __len__(self) -> int:
        return 256

    @mon.timer("load")  # runs in the loader's worker
    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        point = torch.randn(8, generator=torch.Generator().manual_seed(index))
        return point, point.sum(0, keepdim=True)


def show(event: mon.Event) -> None:
    if isinstance(event, mon.StatEvent) and event.merged:
        summary = event.summary
        slowest = "" if event.slowest_rank is None else f", slowest rank {event.slowest_rank}"
        print(
            f"epoch {event.step} {event.stat}: {summary.count} samples, "
            f"mean {summary.mean:.3g}, p99 {summary.quantile(0.99):.3g}{slowest}"
        )


def train() -> None:
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    points = Points()
    sampler = DistributedSampler[int](points)
    loader = DataLoader(
        points, 32, sampler=sampler, num_workers=1, worker_init_fn=worker_initializer()
    )
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            with mon.timer("forward"):
                losses = (model(inputs) - targets).square()
                if dist.get_rank() == 1:
                    time.sleep(0.02)  # a planted straggler
            with mon.timer("backward"):  # it includes the wait for the straggler
                optimizer.zero_grad()
                losses.mean().backward()
                optimizer.step()
            mon.get_stat("loss").add_many(losses)
        mon.step(epoch)


if __name__ == "__main__":
    mon.register_event_handler(show, match=["loss", "load", "forward", "backward"])
    mon.register_event_handler(print, match=["asyncmon.ranks.missing", "asyncmon.stall"])
    with mon.track("runs/ddp", window_size="step"):
        dist.init_process_group("gloo")
        train()
        dist.destroy_process_group()
