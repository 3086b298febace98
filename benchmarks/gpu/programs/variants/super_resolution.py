"""The changes to try on `frameworks/super_resolution.py`."""

from benchmarks.gpu.programs.edits import (
    CHANNELS_LAST,
    CUDNN_BENCHMARK,
    GRAPHED,
    TF32,
    before_the_loop,
    larger_batches,
    under_autocast,
)
from benchmarks.gpu.variant_runs import Plan, Variant

STEP = "place.copy_(enlarge(batch.to(clock.DEVICE)).cpu())"
UPLOAD = "batch.to(clock.DEVICE, non_blocking=True)"

VARIANTS = {
    # The tiles have the size that the model was built for, so its masks are on the GPU already.
    "launch_bound": Variant(before_the_loop(GRAPHED + "enlarge = graphed(enlarge)")),
    "mixed_precision": under_autocast("upscaler.model.forward", gives_float32=True),
    "fp32_matmul": TF32,
    **larger_batches("8", factors=(2, 4), before='2 if clock.DEVICE == "cpu" else '),
    # The 36 blocks compile twice, with and without the shift. Stochastic depth does nothing in inference.
    "elementwise_chain": Variant(
        before_the_loop("""
blocks = [block for layer in upscaler.model.layers for block in layer.residual_group.blocks]
for block in blocks:
    block.drop_path = torch.nn.Identity()
compiled = torch.compile(type(block).forward, dynamic=False)
type(block).forward = lambda self, x, size: compiled(self, x.contiguous(), size)""")
    ),
    # The fused kernel needs the heads padded from 30 to 32. An image's windows count as heads, to share one bias.
    "unfused_attention": Variant(
        before_the_loop("""
def attend(self, x, mask=None):
    windows, tokens, width = x.shape
    size = width // self.num_heads
    bias = self.relative_position_bias_table[self.relative_position_index].permute(2, 0, 1).contiguous()
    if mask is not None:
        bias = (bias + mask[:, None]).flatten(0, 1)
    parts = self.qkv(x).view(windows, tokens, 3, self.num_heads, size).permute(2, 0, 3, 1, 4)
    parts = torch.nn.functional.pad(parts, (0, -size % 8)).reshape(3, -1, len(bias), tokens, size + -size % 8)
    mixed = torch.nn.functional.scaled_dot_product_attention(*parts.unbind(), bias[None], scale=self.scale)
    mixed = mixed[..., :size].unflatten(1, (-1, self.num_heads)).transpose(2, 3)
    return self.proj(mixed.reshape(windows, tokens, width))
type(upscaler.model.layers[0].residual_group.blocks[0].attn).forward = attend""")
    ),
    "copies": Variant(
        {"@torch.no_grad()": "model = upscaler.model\n@torch.no_grad()"} | CHANNELS_LAST.edits, says="channels_last"
    ),
    "cudnn_benchmark": CUDNN_BENCHMARK,
    # The host still waits for each result.
    "pageable_copy": Variant(
        {STEP: f"place.copy_(enlarge({UPLOAD}))"}
        | before_the_loop("""
if clock.DEVICE == "cuda":
    tiles, enlarged = tiles.pin_memory(), enlarged.pin_memory()""")
    ),
    # A download that does not wait needs pinned memory.
    "synchronisation": Variant(
        {STEP: f"place.copy_(enlarge({UPLOAD}), non_blocking=True)"}
        | before_the_loop("""
if clock.DEVICE == "cuda":
    enlarged = enlarged.pin_memory()""")
    ),
}

PLANS = {"super_resolution": Plan(VARIANTS, turns=4, steps=4, gigabytes=22)}
