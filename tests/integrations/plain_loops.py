"""Plain torch loops, as people write them. Each is tracked by itself if asyncmon is running."""

import contextlib
import json
import sys
import time
import warnings

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

mon = sys.modules.get("asyncmon")


class Points(Dataset):
    def __init__(self, size, delay=0.0):
        self.size, self.delay, self.transform = size, delay, nn.Identity()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.delay)
        return self.transform(torch.randn(4))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, batch):
        return self.second(self.first(batch)).square().mean()


def learn(model, optimizer, batch):
    loss = model(batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def accumulating(model, optimizer):
    training, held_out = DataLoader(Points(22), 4), DataLoader(Points(8), 4)
    for _ in range(2):
        for index, batch in enumerate(training):
            model(batch).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        for batch in held_out:
            with torch.no_grad():
                model(batch)


def slow(model, optimizer):
    for step, batch in enumerate(DataLoader(Points(100, 0.01), 4)):
        learn(model, optimizer, batch)
        if step == 15:
            break


def without_loader(model, optimizer):
    for _ in range(75):
        learn(model, optimizer, torch.randn(4, 4))


def two_optimizers(model, optimizer):
    second = torch.optim.Adam(model.second.parameters())
    for batch in DataLoader(Points(20), 4, num_workers=1):
        hidden = checkpoint(model.first, batch.requires_grad_(), use_reentrant=True)
        model.second(hidden).sum().backward()
        optimizer.step()
        second.step()


def compiled_model(model, optimizer):
    model = torch.compile(model, backend="eager")
    for batch in DataLoader(Points(20), 4):
        learn(model, optimizer, batch)


def compiled_step(model, optimizer):
    step = torch.compile(learn, backend="eager")
    for batch in DataLoader(Points(20), 4):
        step(model, optimizer, batch)


def own_timers(model, optimizer):
    for step, batch in enumerate(DataLoader(Points(20), 4), 100):
        with mon.timer("train/step") if mon else contextlib.nullcontext():
            learn(model, optimizer, batch)
        if mon:
            mon.counter("train/samples").inc(len(batch))
            mon.step(step)


def failing(model, optimizer):
    for step, batch in enumerate(DataLoader(Points(20), 4)):
        model(batch).backward()
        if step == 3:
            raise MemoryError
        optimizer.step()


def main(names):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", ".*global hooks")
    results = {}
    for name in names:
        torch.manual_seed(0)
        torch.compiler.reset()
        counters.clear()
        with contextlib.suppress(MemoryError), mon.track(name) if mon else contextlib.nullcontext():
            model = Model()
            globals()[name](model, torch.optim.SGD(model.parameters(), lr=0.1))
        breaks = sum(counters["graph_break"].values())
        compiles = breaks, counters["frames"]["total"], counters["stats"]["unique_graphs"]
        results[name] = model.first.weight.tolist(), compiles
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])
