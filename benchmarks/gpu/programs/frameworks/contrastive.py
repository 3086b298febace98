"""open_clip: contrastive training of CLIP ViT-B/32 on images with captions, under autocast. A step is one update."""

import math

import clock
import numpy as np
import open_clip
import torch
from PIL import Image

torch.manual_seed(0)
BATCH = 2 if clock.DEVICE == "cpu" else 64
TINY = {"vision_cfg": {"layers": 2, "width": 64, "patch_size": 32}, "text_cfg": {"layers": 2, "width": 64, "heads": 1}}

model, preprocess, _ = open_clip.create_model_and_transforms(
    "ViT-B-32", device=clock.DEVICE, **(TINY if clock.DEVICE == "cpu" else {})
)
tokenizer = open_clip.get_tokenizer("ViT-B-32")
photos = [Image.fromarray(pixels) for pixels in np.random.default_rng(0).integers(0, 256, (64, 256, 256, 3), np.uint8)]


class Captioned(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * clock.STEPS

    def __getitem__(self, index):
        return preprocess(photos[index % len(photos)]), tokenizer(f"a photo of item {index} on a wooden table")[0]


loader = torch.utils.data.DataLoader(Captioned(), BATCH, shuffle=True, num_workers=4, pin_memory=True)
criterion = open_clip.ClipLoss()
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), eps=1e-6, weight_decay=0.2, lr=1e-4)


def update(images, texts):
    optimizer.zero_grad()
    with torch.autocast(clock.DEVICE, torch.bfloat16):
        loss = criterion(*model(images, texts))
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        model.logit_scale.clamp_(0, math.log(100))
    return loss.detach()


clock.gate()
for images, texts in loader:
    loss = update(images.to(clock.DEVICE, non_blocking=True), texts.to(clock.DEVICE, non_blocking=True))
    clock.tick()
clock.done(loss)
