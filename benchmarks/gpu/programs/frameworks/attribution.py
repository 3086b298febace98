"""Captum: integrated gradients of torchvision's ResNet-18. A step explains one batch, at 50 points for each image."""

import clock
import torch
import torchvision
from captum.attr import IntegratedGradients

torch.manual_seed(0)
BATCH = 2
PIXELS = 32 if clock.DEVICE == "cpu" else 224

count = BATCH * clock.STEPS
photos = torch.utils.data.TensorDataset(torch.randn(count, 3, PIXELS, PIXELS), torch.randint(1000, (count,)))
loader = torch.utils.data.DataLoader(photos, BATCH)
model = torchvision.models.resnet18().to(clock.DEVICE).eval()
integrated_gradients = IntegratedGradients(model)


def explain(images, labels):
    return integrated_gradients.attribute(images, target=labels)


maps = []
clock.gate()
for images, labels in loader:
    attributions = explain(images.to(clock.DEVICE), labels.to(clock.DEVICE))
    maps.append(attributions.abs().sum(1).cpu())
    clock.tick()
clock.done(maps[-1])
