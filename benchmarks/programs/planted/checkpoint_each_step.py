"""Each step saves a large checkpoint."""

import tempfile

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


replay = torch.zeros(6_000_000)
with tempfile.TemporaryDirectory() as folder:
    for _ in range(120):
        train_on(torch.randn(256, 256))
        torch.save([model.state_dict(), replay], f"{folder}/last.pt")  # planted: computing
