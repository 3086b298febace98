"""A serving loop with piecewise graphs for eight batch sizes, and eager attention between the pieces.

With --signal it sends itself SIGUSR1 three times, and prints its longest step after each.
"""

import os
import random
import signal
import sys
import time

import torch
from torch import nn
from torch.nn import functional

from benchmarks.gpu.programs.clock import StepClock

WIDTH, LAYERS, HEADS, CONTEXT, SIZES = 2048, 8, 16, 512, (1, 2, 4, 8, 16, 32, 64, 128)
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.bfloat16)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = torch.randn(2, SIZES[-1], HEADS, CONTEXT, WIDTH // HEADS)

    def forward(self, qkv, out):
        query = qkv[:, :WIDTH].view(len(qkv), HEADS, 1, -1)
        out.copy_(functional.scaled_dot_product_attention(query, *self.cache[:, : len(qkv)]).flatten(1))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.attn = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), Attention()
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 11264), nn.GLU(), nn.Linear(5632, WIDTH))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(Layer() for _ in range(LAYERS)), nn.Linear(WIDTH, 32000)

    def piece(self, number, x, attended):
        if number:
            x = x + self.layers[number - 1].out(attended)
            x = x + self.layers[number - 1].mlp(x)
        return x, self.layers[number].qkv(self.layers[number].norm(x)) if number < LAYERS else self.head(x)


with torch.device("cuda"):
    model, inputs, attended = Model(), torch.randn(SIZES[-1], WIDTH), torch.zeros(SIZES[-1], WIDTH)
pool, pieces = torch.cuda.graph_pool_handle(), {size: [] for size in SIZES}
for size in reversed(SIZES):
    x = inputs[:size]
    for number in range(LAYERS + 1):
        model.piece(number, x, attended[:size])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
            x, output = model.piece(number, x, attended[:size])
        pieces[size].append((graph, x, output))
    model.layers[0].attn(pieces[size][0][2], attended[:size])


def schedule():
    time.sleep(0.0003)
    return random.choice(SIZES)


def sample(logits):
    return logits.float().softmax(-1).argmax(-1).tolist()


def serve(seconds):
    clock, end = StepClock(), time.time() + seconds
    clock.tick()
    while clock.times[-1] < end:
        size = schedule()
        for number, (graph, _, output) in enumerate(pieces[size]):
            graph.replay()
            if number < LAYERS:
                model.layers[number].attn(output, attended[:size])
        sample(output)
        clock.tick()
    return clock


random.seed(0)
clock, longest = serve(0.5 if "--signal" in sys.argv else 2), []
for seconds in (10, 6, 6) if "--signal" in sys.argv else ():
    os.kill(os.getpid(), signal.SIGUSR1)
    longest.append(max(serve(seconds).lengths()))
clock.print(longest_seconds=longest)
