"""Flax NNX with Optax: training a small transformer language model, and logging its loss. A step is one update."""

import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import clock
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx

BATCH, LENGTH, WIDTH, LAYERS, VOCABULARY = (2, 16, 64, 2, 128) if clock.DEVICE == "cpu" else (16, 512, 512, 4, 8192)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(num_heads=8, in_features=WIDTH, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions(jnp.arange(LENGTH))
        return self.head(self.norm(self.blocks(x)))


def loss_of(model, batch):
    logits = model(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


@nnx.jit
def train_step(model, optimizer, batch):
    loss, gradients = nnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, gradients)
    return loss


def next_batch():
    starts = random.integers(0, len(corpus) - LENGTH, BATCH)
    return np.stack([corpus[start : start + LENGTH + 1] for start in starts])


random = np.random.default_rng(0)
corpus = random.integers(0, VOCABULARY, 1_000_000, dtype=np.int32)
model = Transformer(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(3e-4), wrt=nnx.Param)
# The first step compiles, so it belongs to the set-up.
losses = [float(train_step(model, optimizer, next_batch()))]
clock.gate()
for _ in range(clock.STEPS):
    loss = train_step(model, optimizer, next_batch())
    losses.append(float(loss))
    clock.tick()
clock.done(torch.tensor(losses))
