"""A compiled GPT in training, whose DataLoader takes half of each step."""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional

from benchmarks.gpu.programs.clock import StepClock

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--vocabulary", type=int, default=50257)
options = parser.parse_args()
VOCABULARY, WIDTH, LAYERS, HEADS, TOKENS, BATCH = options.vocabulary, 768, 6, 12, 1024, 8


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = (part.view(BATCH, TOKENS, HEADS, -1).transpose(1, 2) for part in self.c_attn(x).split(WIDTH, 2))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.h, self.ln_f = nn.ModuleList(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, tokens, targets):
        x = self.wte(tokens) + self.wpe(torch.arange(TOKENS, device=tokens.device))
        for block in self.h:
            x = block(x)
        return functional.cross_entropy(self.lm_head(self.ln_f(x)).flatten(0, 1), targets.flatten())


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 48 * BATCH

    def __getitem__(self, index):
        time.sleep(0.001)
        text = torch.randint(VOCABULARY, (TOKENS + 1,))
        return text[:-1], text[1:]


model, clock = GPT().cuda(), StepClock()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
model = torch.compile(model, mode="reduce-overhead")
for batch in torch.utils.data.DataLoader(Texts(), BATCH, num_workers=options.workers, pin_memory=options.workers > 0):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = model(*(part.cuda(non_blocking=True) for part in batch))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    clock.tick()
clock.print()
