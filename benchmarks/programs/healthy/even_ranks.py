"""Two ranks that keep one pace."""

import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn


def read_shard(rank):
    time.sleep(0.015)
    return torch.randn(64, 256)


def train(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(100):
        time.sleep(0.01)
        loss = model(read_shard(rank)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, [f"{folder}/store"], nprocs=2)
