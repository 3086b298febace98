"""ResNet-50 at batch 4 with no graph, so that launching takes most of each step."""

import contextlib
import sys

import torch
import torchvision

from benchmarks.gpu.programs.clock import StepClock

model = torchvision.models.resnet50().cuda().half().eval().to(memory_format=torch.channels_last)
images = torch.randn(4, 3, 224, 224, device="cuda", dtype=torch.half).to(memory_format=torch.channels_last)
clock = StepClock()
with torch.no_grad(), torch.profiler.profile() if "--torch-profiler" in sys.argv else contextlib.nullcontext():
    for _ in range(100):
        model(images).argmax(-1).tolist()
        clock.tick()
clock.print()
