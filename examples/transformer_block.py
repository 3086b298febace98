"""A transformer block under your own torch.profiler. Writes the raw and the labelled trace, to open side by side."""

import torch
from torch import nn
from torch.nn import functional

import kernelmark as km


class Block(nn.Module):
    def __init__(self, width=1024, heads=16):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        with km.mark("qkv_proj"):
            query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        with km.mark("attention", lane="attention", heads=self.heads):
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        with km.mark("out_proj"):
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
        with km.mark("mlp", lane="mlp"):
            return x + self.mlp(x)


block = Block().cuda().half().requires_grad_(False)
x = torch.randn(4, 512, 1024, device="cuda", dtype=torch.half)
block(x)

graph = torch.cuda.CUDAGraph()
with km.graph(graph, name="block"):
    block(x)

with torch.profiler.profile(acc_events=True) as profiler:
    for _ in range(5):
        graph.replay()
    torch.cuda.synchronize()
profiler.export_chrome_trace("block.raw.json")
km.save_labels("block.labels.json")

# The same on any machine: kernelmark annotate block.raw.json -a block.labels.json -o block.labelled.json.gz
result = km.load("block.raw.json", "block.labels.json")
result.export("block.labelled.json.gz")
print(result.report())
print("Open block.raw.json and block.labelled.json.gz in https://ui.perfetto.dev")
