"""A training script that knows nothing of asyncmon. Try `asyncmon run examples/plain_loop.py`."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __len__(self) -> int:
        return 1600

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.002)  # planted: a slow disk
        return torch.randn(784) + index % 10, index % 10


torch.set_num_threads(1)  # on a busy machine, more threads would wait for each other
model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters())
for images, labels in DataLoader(Images(), batch_size=16, shuffle=True):
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.3f}")
