"""spandrel: enlarging photos four times with SwinIR, in tiles of 64 × 64 pixels. A step is one batch of tiles."""

import clock
import torch
from spandrel import ModelLoader
from spandrel.architectures.SwinIR import SwinIR

torch.manual_seed(0)
BATCH = 2 if clock.DEVICE == "cpu" else 8
TILE, DEPTHS = (16, [2, 2]) if clock.DEVICE == "cpu" else (64, [6] * 6)

# Random weights stand in for the checkpoint of the classical model.
checkpoint = SwinIR(
    img_size=TILE,
    window_size=8,
    embed_dim=180,
    depths=DEPTHS,
    num_heads=[6] * len(DEPTHS),
    mlp_ratio=2,
    upscale=4,
    upsampler="pixelshuffle",
).state_dict()
upscaler = ModelLoader().load_from_state_dict(checkpoint).to(clock.DEVICE).eval()
tiles = torch.randint(256, (BATCH * clock.STEPS, TILE, TILE, 3), dtype=torch.uint8)
enlarged = torch.zeros(len(tiles), TILE * upscaler.scale, TILE * upscaler.scale, 3, dtype=torch.uint8)


@torch.no_grad()
def enlarge(batch):
    result = upscaler(batch.permute(0, 3, 1, 2).contiguous() / 255)
    return (result.float() * 255).round().byte().permute(0, 2, 3, 1).contiguous()


clock.gate()
for batch, place in zip(tiles.split(BATCH), enlarged.split(BATCH), strict=True):
    place.copy_(enlarge(batch.to(clock.DEVICE)).cpu())
    clock.tick()
clock.done(enlarged[-1])
