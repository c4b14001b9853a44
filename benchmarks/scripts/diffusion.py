"""A small diffusion model under Accelerate."""

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel

accelerator, schedule = Accelerator(cpu=True), DDPMScheduler()
model = UNet2DModel(block_out_channels=(32, 64, 64, 64), layers_per_block=1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for _ in range(3):
    images, noise, times = torch.rand(8, 3, 48, 48), torch.randn(8, 3, 48, 48), torch.randint(1000, (8,))
    guess = model(schedule.add_noise(images, noise, times), times).sample
    accelerator.backward(torch.nn.functional.mse_loss(guess, noise))
    optimizer.step()
    optimizer.zero_grad()
