"""Fits a line to shuffled points, and halves the learning rate now and then."""

import argparse

import torch
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--halve-every", type=int, default=40)
options = parser.parse_args()
if options.seed is not None:
    torch.manual_seed(options.seed)

points = torch.linspace(-1, 1, 400).reshape(-1, 1)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, options.halve_every, 0.5)

for x, y in DataLoader(TensorDataset(points, 3 * points + 1), batch_size=8, shuffle=True):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    schedule.step()
