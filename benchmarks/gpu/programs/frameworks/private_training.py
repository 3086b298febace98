"""Opacus: private training of a wide ResNet on small images, in Poisson-sampled batches. A step is one update."""

import clock
import numpy as np
import torch
from opacus import PrivacyEngine
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

torch.manual_seed(0)
BATCH = 4 if clock.DEVICE == "cpu" else 128


class Pictures(Dataset):
    def __init__(self, count):
        random = np.random.default_rng(0)
        self.images = random.integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)
        self.labels = random.integers(0, 10, count).tolist()
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(3 * [0.5], 3 * [0.25])])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class Block(nn.Module):
    """Opacus allows neither batch norms nor changes in place, which torchvision's ResNets have."""

    def __init__(self, before, after, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.GroupNorm(16, before),
            nn.ReLU(),
            nn.Conv2d(before, after, 3, stride, padding=1, bias=False),
            nn.GroupNorm(16, after),
            nn.ReLU(),
            nn.Conv2d(after, after, 3, padding=1, bias=False),
        )
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1, stride, bias=False)

    def forward(self, x):
        return self.shortcut(x) + self.body(x)


shapes = (16, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1, bias=False),
    *(Block(*shape) for shape in shapes),
    nn.GroupNorm(16, 256),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(256, 10),
).to(clock.DEVICE)
model, optimizer, loader = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=1e-3),
    data_loader=DataLoader(Pictures(BATCH * clock.STEPS), batch_size=BATCH),
    noise_multiplier=1.1,
    max_grad_norm=1.0,
)
criterion = nn.CrossEntropyLoss()
losses = []
clock.gate()
for images, labels in loader:
    images, labels = images.to(clock.DEVICE), labels.to(clock.DEVICE)
    optimizer.zero_grad()
    loss = criterion(model(images), labels)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    clock.tick()
clock.done(torch.tensor(losses))
