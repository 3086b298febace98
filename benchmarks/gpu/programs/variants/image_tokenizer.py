"""The changes to try on `frameworks/image_tokenizer.py`."""

from benchmarks.gpu.programs.edits import (
    CHANNELS_LAST,
    CUDNN_BENCHMARK,
    GRAPHED,
    TF32,
    before_the_loop,
    capturable,
    larger_batches,
    optimizer,
    pinned,
    under_autocast,
    workers,
)
from benchmarks.gpu.variant_runs import Plan, Variant

# In each step the codebook reads a flag from the GPU, which says that it needs no k-means start.
NO_FLAG_READ = "model.quantizer._codebook.init_embed_ = lambda *args, **kwargs: None\n"

VARIANTS = {
    "launch_bound": Variant(capturable("1e-4") | before_the_loop(GRAPHED + NO_FLAG_READ + "update = graphed(update)")),
    # The codebook keeps to float32 by itself.
    "mixed_precision": under_autocast("model.forward"),
    "fp32_matmul": TF32,
    **larger_batches("32", factors=(2, 4), before='2 if clock.DEVICE == "cpu" else '),
    # The eight residual blocks have two shapes. The quantizer hands on a permuted tensor, which would be a third.
    "elementwise_chain": Variant(
        before_the_loop("""
residual = torch.compile(Residual.forward, dynamic=False)
Residual.forward = lambda self, x: residual(self, x.contiguous())""")
    ),
    "unfused_optimizer": Variant(optimizer("1e-4", "fused")),
    "copies": CHANNELS_LAST,
    "cudnn_benchmark": CUDNN_BENCHMARK,
    "host_wait": workers("sampler=sampler"),
    "pageable_copy": pinned("sampler=sampler", "images"),
    "synchronisation": Variant(
        {
            'print(f"loss: {loss.item():.3f}, codes: {codes.unique().numel()}")': "history.append((loss, codes))",
            "images.to(clock.DEVICE)": "images.to(clock.DEVICE, non_blocking=True)",
        }
        | before_the_loop(NO_FLAG_READ + "history = []")
    ),
}

PLANS = {"image_tokenizer": Plan(VARIANTS, turns=4, steps=6, gigabytes=75)}
