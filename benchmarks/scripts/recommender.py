"""Large embedding tables, Adagrad, and a ranking of every item."""

import torch
from torch import nn

users, items = nn.Embedding(50_000, 64), nn.Embedding(20_000, 64)
optimizer = torch.optim.Adagrad([users.weight, items.weight])
for _ in range(50):
    who, liked, other = torch.randint(20_000, (3, 4096))
    margin = (users(who) * (items(liked) - items(other))).sum(1)
    optimizer.zero_grad()
    nn.functional.softplus(-margin).mean().backward()
    optimizer.step()
with torch.inference_mode():
    best = (users(torch.arange(1000)) @ items.weight.T).topk(10).indices
