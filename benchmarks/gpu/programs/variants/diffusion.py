"""The changes to try on `frameworks/diffusion.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, before_the_loop
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "copies": Variant(
        before_the_loop("""
unet.to(memory_format=torch.channels_last)
unet.conv_in.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last))""")
    ),
    "launch_bound": Variant(before_the_loop(GRAPHED + "unet.forward = graphed(unet.forward)")),
    # Only the blocks at the two finest resolutions, since each shape compiles anew.
    "elementwise_chain": Variant(
        before_the_loop("""
for level in *unet.down_blocks[:2], *unet.up_blocks[-2:]:
    for block in level.resnets:
        block.compile(dynamic=False)""")
    ),
}

PLANS = {"diffusion": Plan(VARIANTS, forks=False, gigabytes=14)}
