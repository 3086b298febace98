"""diffusers: sampling three batches of images with DDIM, in half precision. A step is one denoising step."""

import clock
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

torch.manual_seed(0)
BATCH, PIXELS, DTYPE = (1, 32, torch.float32) if clock.DEVICE == "cpu" else (32, 128, torch.float16)


class Pipeline(DDIMPipeline):
    def progress_bar(self, timesteps):
        for timestep in timesteps:
            yield timestep
            clock.tick()


unet = UNet2DModel(
    sample_size=PIXELS,
    block_out_channels=(128, 128, 256, 256, 512, 512),
    down_block_types=4 * ("DownBlock2D",) + ("AttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "AttnUpBlock2D") + 4 * ("UpBlock2D",),
)
pipeline = Pipeline(unet.eval(), DDIMScheduler()).to(clock.DEVICE, DTYPE)
clock.gate()
for seed in range(3):
    generator = torch.Generator(clock.DEVICE).manual_seed(seed)
    images = pipeline(BATCH, generator, num_inference_steps=2 * clock.STEPS // 5, output_type="np").images
clock.done(torch.from_numpy(images))
