"""Predicts a price from two inputs, of which one was never normalized. It diverges in warm-up."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"rooms": nn.Linear(1, 1), "area": nn.Linear(1, 1, bias=False)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2000)

for step in range(1000):
    rows = torch.arange(32.0)[:, None] + 32 * step
    rooms, area = (rows % 5) - 2, 20 + rows % 7
    loss = nn.functional.mse_loss(model.rooms(rooms) + model.area(area), rooms + area / 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    warm_up.step()
