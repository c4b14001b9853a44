"""A variational autoencoder, with transposed convolutions and `torch.distributions`."""

import torch
from torch import nn

encoder = nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 4, 2, 1))
decoder = nn.Sequential(
    nn.ConvTranspose2d(16, 32, 4, 2, 1), nn.SiLU(), nn.Upsample(scale_factor=2), nn.Conv2d(32, 3, 1)
)
optimizer = torch.optim.AdamW([*encoder.parameters(), *decoder.parameters()])
for _ in range(4):
    images = torch.rand(32, 3, 96, 96)
    mean, spread = encoder(images).chunk(2, 1)
    belief = torch.distributions.Normal(mean, spread.exp())
    loss = nn.functional.binary_cross_entropy_with_logits(decoder(belief.rsample()), images)
    (loss + torch.distributions.kl_divergence(belief, torch.distributions.Normal(0, 1)).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
