"""The changes to try on `frameworks/self_supervised.py`."""

from benchmarks.gpu.programs.edits import (
    CHANNELS_LAST,
    CUDNN_BENCHMARK,
    GRAPHED,
    LONGER,
    TF32,
    before_the_loop,
    larger_batches,
    optimizer,
    pinned,
    under_autocast,
    with_workers,
)
from benchmarks.gpu.variant_runs import Plan, Variant

# The same loss as lightly's, which drops the diagonal with a boolean index and so reads a count from the GPU.
NT_XENT_WITHOUT_READS = """
def criterion(first, second):
    views = nn.functional.normalize(torch.cat([first, second]), dim=1)
    own = torch.eye(len(views), dtype=torch.bool, device=views.device)
    partners = torch.arange(len(views), device=views.device).roll(len(first))
    return nn.functional.cross_entropy((views @ views.T / 0.5).masked_fill(own, -torch.inf), partners)
"""

VARIANTS = {
    "launch_bound": Variant(before_the_loop(GRAPHED + NT_XENT_WITHOUT_READS + "update = graphed(update)")),
    "mixed_precision": under_autocast("model.forward", gives_float32=True),
    "fp32_matmul": TF32,
    **larger_batches("64", before='4 if clock.DEVICE == "cpu" else '),
    # Each shape compiles anew. These residual blocks keep their input's shape. So does the last, but on its images of
    # one pixel PyTorch 2.11's compiled backward pass fails a check of strides.
    "elementwise_chain": Variant(
        before_the_loop("""
for block in model.backbone[4][0], *(stage[1] for stage in model.backbone[4:7]):
    block.compile(dynamic=False)""")
    ),
    "unfused_optimizer": Variant(optimizer("0.06", "fused")),
    "copies": CHANNELS_LAST,
    "cudnn_benchmark": CUDNN_BENCHMARK,
    "host_wait": Variant({"num_workers=4": "num_workers=8"}, skip=17),
    "pageable_copy": pinned("num_workers=4", "first", "second"),
    "synchronisation": Variant(before_the_loop(NT_XENT_WITHOUT_READS)),
}
for name, count in ("launch_bound", 9), ("batch_size 4", 10):
    VARIANTS[name] = with_workers(VARIANTS[name], count)

# Four workers have eight batches ready when a turn begins, and deliver four at a time.
PLANS = {"self_supervised": Plan(VARIANTS, turns=3, skip=9, steps=12, edits=LONGER, gigabytes=16)}
