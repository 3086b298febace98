"""The changes to try on `frameworks/byte_language_model.py`."""

from benchmarks.gpu.programs.edits import GRAPHED_UPDATE, TF32, before_the_loop, capturable, optimizer, under_autocast
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "mixed_precision": under_autocast("model.forward"),
    "fp32_matmul": TF32,
    # Left to choose, the library would take a Triton kernel of its own.
    "unfused_attention": Variant(
        {"heads=8": "heads=8, attn_flash=True, attn_flash_fn=torch.nn.functional.scaled_dot_product_attention"}
    ),
    "elementwise_chain": Variant(
        before_the_loop("""
for _, block, _ in decoder.layers:
    block.compile(dynamic=False)""")
    ),
    "launch_bound": Variant(capturable("1e-4") | GRAPHED_UPDATE),
    "unfused_optimizer": Variant(optimizer("1e-4", "fused")),
    "batch_size": Variant({"BATCH = 4": "BATCH = 8"}, work=2),
}

PLANS = {"byte_language_model": Plan(VARIANTS, steps=6, forks=False, gigabytes=40)}
