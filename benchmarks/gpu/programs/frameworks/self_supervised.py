"""lightly: SimCLR training of a ResNet-18 on images of CIFAR's size. A step is one update, on two views of a batch."""

import os

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import clock
import numpy as np
import torch
import torchvision
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch import nn

torch.manual_seed(0)
BATCH = 4 if clock.DEVICE == "cpu" else 64

photos = np.random.default_rng(0).integers(0, 256, (4096, 32, 32, 3), np.uint8)
transform = SimCLRTransform(input_size=32, gaussian_blur=0.0)


class Unlabelled(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * clock.STEPS

    def __getitem__(self, index):
        return transform(Image.fromarray(photos[index % len(photos)]))


class SimCLR(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(*list(torchvision.models.resnet18().children())[:-1])
        self.projection_head = SimCLRProjectionHead(512, 512, 128)

    def forward(self, images):
        return self.projection_head(self.backbone(images).flatten(start_dim=1))


loader = torch.utils.data.DataLoader(Unlabelled(), BATCH, shuffle=True, drop_last=True, num_workers=4)
model = SimCLR().to(clock.DEVICE)
criterion = NTXentLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.06)


def update(first, second):
    loss = criterion(model(first), model(second))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


total = 0
clock.gate()
for first, second in loader:
    total += update(first.to(clock.DEVICE), second.to(clock.DEVICE))
    clock.tick()
clock.done(total)
