"""Learns an embedding in which pairs of points lie at given distances. The loss turns to NaN."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
points = torch.arange(400.0).reshape(100, 4).sin()

for step in range(1, 21):
    rows = torch.arange(4) + 4 * step
    first, second = points[rows], points[100 - rows]
    wanted = (first - second).norm(dim=1)

    distance = (model(first) - model(second)).square().sum(dim=1).sqrt()
    loss = nn.functional.mse_loss(distance, wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 5 == 0:
        print(f"step {step}: loss {loss.item():.2f}")
