"""Trains a small GPT, with each step captured as one CUDA graph. Its defaults leave room for advice."""

from __future__ import annotations

import argparse
import time
from typing import Any

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, TOKENS, BATCH, STEPS = 768, 12, 2, 512, 8, 60


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Any) -> Any:
        query, key, value = self.qkv(x).view(BATCH, TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape_as(x))


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.norm = Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Any) -> Any:
        x = self.norm(x + self.attention(x))
        return x + self.mlp(x)


class GPT(nn.Module):  # type: ignore[misc]
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head, self.loss = nn.Linear(WIDTH, vocabulary, bias=False), nn.CrossEntropyLoss()

    def forward(self, text: Any) -> Any:
        logits = self.head(self.blocks(self.embedding(text[:, :-1])))
        return self.loss(logits.flatten(0, 1), text[:, 1:].flatten())


class Texts(torch.utils.data.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return STEPS * BATCH

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.001)  # Stands for reading and tokenising a file.
        return torch.randint(50_000, [TOKENS + 1])


def train(options: argparse.Namespace) -> None:
    model = GPT(options.vocabulary).cuda().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True, fused=options.fused or None)
    text = torch.zeros(BATCH, TOKENS + 1, dtype=torch.long, device="cuda")

    def step() -> Any:
        optimizer.zero_grad()
        loss = model(text)
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    for batch in torch.utils.data.DataLoader(Texts(), BATCH, num_workers=options.workers):
        text.copy_(batch)
        graph.replay()
        loss.item()
    if options.raw:
        save_raw_trace(graph, *options.raw)


def save_raw_trace(graph: Any, trace: str, labels: str) -> None:
    import kernelmark

    with torch.profiler.profile(acc_events=True) as profiler:
        for _ in range(3):
            graph.replay()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(trace)
    kernelmark.save_labels(labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0, help="of the DataLoader")
    parser.add_argument("--vocabulary", type=int, default=50_257)
    parser.add_argument("--fused", action="store_true", help="use the optimizer's fused kernel")
    parser.add_argument("--raw", nargs=2, metavar=("TRACE", "LABELS"), help="also save what torch.profiler sees")
    train(parser.parse_args())
