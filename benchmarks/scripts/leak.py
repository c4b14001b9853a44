"""Sums its losses with their graphs, for long enough that the loop is cut short."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 10))
total = 0
for _ in range(1500):
    total += model(torch.rand(64, 128)).square().mean()
