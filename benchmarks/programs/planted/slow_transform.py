"""A loader's worker spends its time in one transform."""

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


def blur(image):
    return [sum(image[start : start + 300]) / 300 for start in range(256)]  # planted: input_bound


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 2400

    def __getitem__(self, index):
        return torch.tensor(blur([index / 2400] * 600))


for _ in range(2):
    for batch in torch.utils.data.DataLoader(Images(), batch_size=32, num_workers=1):
        train_on(batch)
