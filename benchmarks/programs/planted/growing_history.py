"""Each step goes through a list that grows."""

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


history = []
for _ in range(300):
    loss = train_on(torch.randn(512, 256))
    history += [loss.item()] * 2500
    mean = sum(value for value in history) / len(history)  # planted: slowdown
