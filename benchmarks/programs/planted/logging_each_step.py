"""Each step formats the weights for a log."""

import logging
import os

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


logging.basicConfig(filename=os.devnull, level=logging.INFO)
for _ in range(150):
    train_on(torch.randn(256, 256))
    logging.info("weights %s", model[0].weight[:100].tolist())  # planted: computing
