"""Trains two transformer blocks with Flax, with no thought of profiling."""

import flax.linen as nn
import jax


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadDotProductAttention(2, name="attention")(nn.RMSNorm(name="norm")(x))
        return x + nn.Dense(x.shape[-1], name="down")(nn.silu(nn.Dense(512, name="up")(x)))


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Block(name="block1")(Block(name="block0")(x))


@jax.jit
def update(weights, batch):
    loss, gradients = jax.value_and_grad(lambda weights: Model().apply(weights, batch).var())(weights)
    return jax.tree.map(lambda weight, gradient: weight - gradient / 1000, weights, gradients), loss


batch = jax.random.normal(jax.random.key(1), (16, 128, 128))
weights = jax.jit(Model().init)(jax.random.key(0), batch)
for _ in range(40):
    weights, loss = update(weights, batch)
    loss.block_until_ready()
print(loss)
