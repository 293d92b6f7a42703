"""A simulator keeps the learner waiting between updates."""

import time

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)


def train_on(batch):
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def step_simulator():
    time.sleep(0.002)  # planted: waiting
    return torch.randn(256)


for _ in range(80):
    train_on(torch.stack([step_simulator() for _ in range(16)]))
