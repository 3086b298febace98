"""The changes to try on `frameworks/detection.py`."""

from benchmarks.gpu.programs.edits import before_the_loop
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    # The whole detector would compile for minutes. These are the 12 of its 16 residual blocks that repeat.
    "compiled_blocks": Variant(
        before_the_loop("""
for stage in 1, 2, 3, 4:
    for block in model.backbone.body[f"layer{stage}"][1:]:
        block.compile(dynamic=False)""")
    ),
    "launch_bound backbone": Variant(
        before_the_loop("""
padded, _ = model.transform(BATCH * [torch.rand(3, 480, 640, device=clock.DEVICE)])
if clock.DEVICE == "cuda":
    torch.cuda.make_graphed_callables(model.backbone, (padded.tensors,))"""),
        says="FasterRCNN/backbone",
    ),
    "batch_size": Variant({"BATCH, CLASSES = 2": "BATCH, CLASSES = 4"}, says="batch_size by 2", work=2),
    "batch_size 4": Variant({"BATCH, CLASSES = 2": "BATCH, CLASSES = 8"}, says="batch_size by 4", work=4),
}

PLANS = {"detection": Plan(VARIANTS, turns=7, gigabytes=44)}
