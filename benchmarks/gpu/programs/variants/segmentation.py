"""The changes to try on `frameworks/segmentation.py`."""

from benchmarks.gpu.programs.edits import CUDNN_BENCHMARK, before_the_loop
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "mixed_precision": Variant(
        before_the_loop("network.forward = torch.autocast(clock.DEVICE, torch.bfloat16)(network.forward)")
    ),
    "pageable_copy": Variant(
        {"num_workers=4": "num_workers=4, pin_memory=True", "max_epochs=1,": "max_epochs=1, non_blocking=True,"}
    ),
    # The trainer reads the loss when it splits the batch's results by sample.
    "synchronisation": Variant({"max_epochs=1,": "max_epochs=1, decollate=False,"}),
    # Only the blocks at the two finest resolutions. The compiler needs plain tensors, without MONAI's metadata.
    "elementwise_chain": Variant(
        before_the_loop("""
network.register_forward_pre_hook(lambda _, args: args[0].as_tensor())
for block in *network.down_layers[0][1:], *network.down_layers[1][1:], *network.up_layers[1], *network.up_layers[2]:
    block.compile(dynamic=False)""")
    ),
    "cudnn_benchmark": CUDNN_BENCHMARK,
}

PLANS = {"segmentation": Plan(VARIANTS, steps=4, forks=False, gigabytes=22)}
