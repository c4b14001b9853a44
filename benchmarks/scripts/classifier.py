"""A convolutional classifier with a data loader, an average of its weights, and validation."""

import copy

import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset

model = torchvision.models.resnet18(num_classes=10)
average = copy.deepcopy(model).eval()
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
data = TensorDataset(torch.rand(96, 3, 64, 64), torch.randint(10, (96,)))
for _ in range(2):
    for images, labels in DataLoader(data, 32, shuffle=True):
        loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.1)
        right = (average(data.tensors[0]).argmax(1) == data.tensors[1]).sum().item()
