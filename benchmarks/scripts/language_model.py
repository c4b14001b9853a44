"""A transformer with checkpointed blocks and gradient accumulation."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(4000, 192), nn.Linear(192, 4000)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(192, 4, 768, batch_first=True) for _ in range(4))

    def forward(self, tokens):
        states = self.words(tokens)
        for block in self.blocks:
            states = checkpoint(block, states, use_reentrant=False)
        return self.head(states)


model = Model()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(6):
    tokens = torch.randint(4000, (8, 257))
    nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    if step % 2 == 1:
        optimizer.step()
        optimizer.zero_grad()
