"""Two optimizers and a gradient penalty."""

import torch
from torch import nn

critic = nn.Sequential(nn.Linear(784, 1024), nn.LeakyReLU(0.2), nn.Linear(1024, 512), nn.Tanh(), nn.Linear(512, 1))
painter = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 784), nn.Tanh())
for_critic, for_painter = (torch.optim.Adam(each.parameters(), 1e-4) for each in (critic, painter))
for step in range(6):
    real, fake = torch.rand(2048, 784), painter(torch.randn(2048, 64))
    between = torch.lerp(real, fake.detach(), torch.rand(2048, 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    loss = critic(fake.detach()).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()
    for_critic.zero_grad()
    loss.backward()
    for_critic.step()
    if step % 2:
        for_painter.zero_grad()
        critic(fake).mean().neg().backward()
        for_painter.step()
