"""segmentation_models_pytorch: training a U-Net on street scenes, which four workers load. A step is one update."""

import clock
import numpy as np
import segmentation_models_pytorch as smp
import torch
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
BATCH, PIXELS = (2, 64) if clock.DEVICE == "cpu" else (16, 320)
CLASSES = 12


class Scenes(Dataset):
    def __init__(self):
        random = np.random.default_rng(0)
        self.images = random.integers(0, 256, (64, 360, 480, 3), dtype=np.uint8)
        self.masks = random.integers(0, CLASSES, (64, 360, 480), dtype=np.uint8)

    def __len__(self):
        return BATCH * clock.STEPS

    def __getitem__(self, index):
        top, left = (int(torch.randint(size - PIXELS, ())) for size in self.masks.shape[1:])
        crop = np.s_[index % len(self.images), top : top + PIXELS, left : left + PIXELS]
        image, mask = self.images[crop], self.masks[crop]
        if torch.rand(()) < 0.5:
            image, mask = image[:, ::-1], mask[:, ::-1]
        return image.transpose(2, 0, 1).astype(np.float32) / 255, mask.astype(np.int64)


loader = DataLoader(Scenes(), batch_size=BATCH, shuffle=True, num_workers=4)
model = smp.Unet("resnet34", encoder_weights=None, in_channels=3, classes=CLASSES).to(clock.DEVICE)
criterion = smp.losses.DiceLoss(smp.losses.MULTICLASS_MODE, from_logits=True)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-4)
total = 0.0
clock.gate()
for images, masks in loader:
    images, masks = images.to(clock.DEVICE), masks.to(clock.DEVICE)
    optimizer.zero_grad()
    loss = criterion(model(images), masks)
    loss.backward()
    optimizer.step()
    total += loss.item()
    clock.tick()
clock.done(torch.tensor(total))
