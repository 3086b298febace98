"""The changes to try on `frameworks/contrastive.py`."""

from benchmarks.gpu.programs.edits import GRAPHED_UPDATE, LONGER, before_the_loop, capturable, optimizer, with_workers
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "launch_bound": Variant(capturable("1e-4") | GRAPHED_UPDATE),
    "batch_size": Variant({"else 64": "else 256"}, work=4),
    # The blocks of a tower share their compiled code.
    "elementwise_chain": Variant(
        before_the_loop("""
for block in *model.visual.transformer.resblocks, *model.transformer.resblocks:
    block.compile(dynamic=False)""")
    ),
    "unfused_optimizer": Variant(optimizer("1e-4", "fused")),
    "host_wait": Variant({"num_workers=4": "num_workers=8"}, skip=17),
}
for name, count in ("launch_bound", 11), ("batch_size", 7):
    VARIANTS[name] = with_workers(VARIANTS[name], count)

PLANS = {"contrastive": Plan(VARIANTS, turns=3, skip=9, steps=12, forks=False, edits=LONGER, gigabytes=36)}
