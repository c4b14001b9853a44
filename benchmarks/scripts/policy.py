"""Reinforcement learning: a rollout keeps every step's graph until the episode ends."""

import torch
from torch import nn

policy = nn.Sequential(nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 8))
optimizer = torch.optim.RMSprop(policy.parameters())
for _ in range(3):
    state, chances = torch.randn(256, 128), []
    for _ in range(60):
        choice = torch.distributions.Categorical(logits=policy(state))
        action = choice.sample()
        chances.append(choice.log_prob(action))
        state = state.roll(1, 1) + action[:, None] * 0.01
    optimizer.zero_grad()
    torch.stack(chances).mean().backward()
    optimizer.step()
