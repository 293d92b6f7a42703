"""A compiled function gets a new shape at each step."""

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


torch._dynamo.config.recompile_limit = 100
compiled = torch.compile(model, backend="aot_eager", dynamic=False)
for step in range(60):
    loss = compiled(torch.randn(8 + step, 256)).square().mean()  # planted: recompiling
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
