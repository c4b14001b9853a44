"""A detector, whose sizes depend on the data."""

import torch
import torchvision

model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=5)
optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
target = {"boxes": torch.tensor([[10.0, 10, 150, 120], [90, 60, 300, 220]]), "labels": torch.tensor([1, 3])}
for _ in range(3):
    loss = sum(model([torch.rand(3, 240, 320), torch.rand(3, 240, 320)], [target, target]).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
