"""vector-quantize-pytorch: training a VQ-VAE that turns photos into 32 × 32 codes. A step is one update."""

import clock
import torch
from torch import nn
from vector_quantize_pytorch import VectorQuantize

torch.manual_seed(0)
BATCH = 2 if clock.DEVICE == "cpu" else 32
PIXELS, WIDTH, CODES = (16, 32, 16) if clock.DEVICE == "cpu" else (128, 128, 1024)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.GroupNorm(32, width),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.GroupNorm(32, width),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, padding=1),
        )

    def forward(self, x):
        return x + self.layers(x)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, WIDTH, 4, stride=2, padding=1),
            Residual(WIDTH),
            Residual(WIDTH),
            nn.Conv2d(WIDTH, 2 * WIDTH, 4, stride=2, padding=1),
            Residual(2 * WIDTH),
            Residual(2 * WIDTH),
        )
        self.quantizer = VectorQuantize(2 * WIDTH, CODES, codebook_dim=32, decay=0.8, accept_image_fmap=True)
        self.decoder = nn.Sequential(
            Residual(2 * WIDTH),
            Residual(2 * WIDTH),
            nn.ConvTranspose2d(2 * WIDTH, WIDTH, 4, stride=2, padding=1),
            Residual(WIDTH),
            Residual(WIDTH),
            nn.ConvTranspose2d(WIDTH, 3, 4, stride=2, padding=1),
        )

    def forward(self, images):
        quantized, codes, commitment = self.quantizer(self.encoder(images))
        return self.decoder(quantized), codes, commitment


photos = torch.randint(256, (512, 3, PIXELS, PIXELS), dtype=torch.uint8)
sampler = torch.utils.data.RandomSampler(photos, num_samples=BATCH * clock.STEPS)
loader = torch.utils.data.DataLoader(photos, BATCH, sampler=sampler)
model = Autoencoder().to(clock.DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


def update(images):
    images = images / 127.5 - 1
    rebuilt, codes, commitment = model(images)
    loss = (rebuilt - images).abs().mean() + commitment
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach(), codes


clock.gate()
for number, images in enumerate(loader):
    loss, codes = update(images.to(clock.DEVICE))
    if number % 20 == 0:
        print(f"loss: {loss.item():.3f}, codes: {codes.unique().numel()}")
    clock.tick()
clock.done(loss)
