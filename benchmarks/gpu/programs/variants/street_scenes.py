"""The changes to try on `frameworks/street_scenes.py`."""

from benchmarks.gpu.programs.edits import (
    CHANNELS_LAST,
    CUDNN_BENCHMARK,
    GRAPHED,
    LONGER,
    before_the_loop,
    capturable,
    under_autocast,
)
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "launch_bound": Variant(
        capturable("2e-4")
        | {
            """    optimizer.zero_grad()
    loss = criterion(model(images), masks)
    loss.backward()
    optimizer.step()
""": "    loss = update(images, masks)\n"
        }
        | before_the_loop(f"""{GRAPHED}
@graphed
def update(images, masks):
    optimizer.zero_grad()
    loss = criterion(model(images), masks)
    loss.backward()
    optimizer.step()
    return loss.detach()
""")
    ),
    "mixed_precision": under_autocast("model.forward", gives_float32=True),
    "copies": CHANNELS_LAST,
    # Only the loss and the decoder's two finest blocks, since each shape compiles anew.
    "elementwise_chain": Variant(
        before_the_loop("""
for module in *model.decoder.blocks[-2:], criterion:
    module.compile(dynamic=False)""")
    ),
    "pageable_copy": Variant(
        {
            "num_workers=4": "num_workers=4, pin_memory=True",
            "images.to(clock.DEVICE)": "images.to(clock.DEVICE, non_blocking=True)",
            "masks.to(clock.DEVICE)": "masks.to(clock.DEVICE, non_blocking=True)",
        }
    ),
    "synchronisation": Variant({"loss.item()": "loss.detach()"}),
    "cudnn_benchmark": CUDNN_BENCHMARK,
}

PLANS = {"street_scenes": Plan(VARIANTS, turns=4, skip=9, steps=8, edits=LONGER, gigabytes=34)}
