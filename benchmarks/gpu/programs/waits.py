"""Each step has host waits of 1, 5 and 20 ms, asleep and busy, while the GPU has nothing to do."""

import json
import time
from collections import defaultdict

import torch

took = defaultdict(list)


def spin_1():
    end = time.perf_counter() + 0.001
    while time.perf_counter() < end:
        pass


def spin_5():
    end = time.perf_counter() + 0.005
    while time.perf_counter() < end:
        pass


def spin_20():
    end = time.perf_counter() + 0.02
    while time.perf_counter() < end:
        pass


def sleep_1():
    time.sleep(0.001)


def sleep_5():
    time.sleep(0.005)


def sleep_20():
    time.sleep(0.02)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1024, 1024)

    def forward(self, x):
        self.layer(x).sum().item()
        for wait in spin_1, sleep_5, spin_20, sleep_1, spin_5, sleep_20:
            start_ns = time.time_ns()
            wait()
            took[wait.__name__].append((start_ns, time.time_ns() - start_ns))


model, x = Model().cuda(), torch.randn(64, 1024, device="cuda")
for _ in range(70):
    model(x)
print(json.dumps(took))
