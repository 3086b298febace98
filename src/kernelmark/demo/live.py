"""Captures and profiles the demo's block. The shipped recording is this function's output."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from kernelmark.runtime.capturing import graph, save_labels
from kernelmark.runtime.marks import mark

_BATCH, _TOKENS, _WIDTH, _HEADS = 4, 2048, 1024, 16
_REPLAYS = 5


def _block(x: Any, weights: dict[str, Any]) -> Any:
    with mark("qkv_proj"):
        qkv = functional.linear(functional.layer_norm(x, [_WIDTH]), weights["qkv"])
        query, key, value = qkv.view(_BATCH, _TOKENS, 3, _HEADS, -1).permute(2, 0, 3, 1, 4)
    with mark("attention", lane="attention", heads=_HEADS):
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    with mark("out_proj"):
        x = x + functional.linear(mixed.transpose(1, 2).reshape_as(x), weights["out"])
    with mark("mlp", lane="mlp"):
        with mark("up"):
            hidden = functional.gelu(functional.linear(functional.layer_norm(x, [_WIDTH]), weights["up"]))
        with mark("down"):
            return x + functional.linear(hidden, weights["down"])


def record(trace: Path, labels: Path) -> str:
    """Write the profiler's own trace and the label file. Returns the GPU's name."""
    shapes = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    weights = {name: _random(rows * _WIDTH, columns * _WIDTH) / 32 for name, (rows, columns) in shapes.items()}
    x, captured = _random(_BATCH, _TOKENS, _WIDTH), torch.cuda.CUDAGraph()
    _block(x, weights)
    with graph(captured, name="transformer block"), mark("block"):
        _block(x, weights)
    # The first launch under a profiler takes milliseconds, so it goes into a warm-up step.
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=1), acc_events=True
    ) as profiler:
        captured.replay()
        torch.cuda.synchronize()
        profiler.step()
        for _ in range(_REPLAYS):
            captured.replay()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(trace))
    save_labels(labels)
    return str(torch.cuda.get_device_name())


def _random(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.float16)
