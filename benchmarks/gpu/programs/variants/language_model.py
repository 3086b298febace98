"""The changes to try on `frameworks/language_model.py`."""

from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "mixed_precision": Variant(
        {
            "rngs=rngs)": "dtype=jnp.bfloat16, rngs=rngs)",
            "logits = model(batch[:, :-1])": "logits = model(batch[:, :-1]).astype(jnp.float32)",
        }
    ),
    # cuDNN's kernel takes only 16 bits.
    "unfused_attention": Variant(
        {
            "class Block(": """import jax
def fused(query, key, value, **_):
    halves = (each.astype(jnp.bfloat16) for each in (query, key, value))
    kernel = "cudnn" if clock.DEVICE == "cuda" else "xla"
    return jax.nn.dot_product_attention(*halves, is_causal=True, implementation=kernel).astype(query.dtype)
class Block(""",
            "decode=False": "decode=False, attention_fn=fused",
            ", mask=nnx.make_causal_mask(x[..., 0])": "",
        }
    ),
    "batch_size": Variant({"(16, 512,": "(32, 512,"}, work=2),
    # Each step waits for the one before it.
    "synchronisation": Variant(
        {"losses.append(float(loss))": "losses[-1:] = float(losses[-1]), loss"},
    ),
    # `nnx.jit` walks the model and the optimizer in Python at each call. This is the remedy in Flax's guide.
    "host_wait launch_bound": Variant(
        {
            "@nnx.jit\ndef train_step(": "def update(",
            "# The first step compiles": """import jax
graph, state = nnx.split((model, optimizer))
leaves, structure = jax.tree.flatten(state)
@jax.jit
def pure_step(leaves, batch):
    model, optimizer = nnx.merge(graph, jax.tree.unflatten(structure, leaves))
    loss = update(model, optimizer, batch)
    return loss, jax.tree.leaves(nnx.state((model, optimizer)))
def train_step(_model, _optimizer, batch):
    loss, leaves[:] = pure_step(leaves, batch)
    return loss
# The first step compiles""",
        }
    ),
}

PLANS = {"language_model": Plan(VARIANTS, skip=2, forks=False, gigabytes=36)}
