"""The changes to try on `frameworks/augmented_classifier.py`."""

from benchmarks.gpu.programs.edits import CHANNELS_LAST, GRAPHED_UPDATE, LONGER, under_autocast
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "host_wait": Variant({"shuffle=True": "shuffle=True, num_workers=4"}, skip=9),
    "pageable_copy": Variant(
        {
            "shuffle=True": "shuffle=True, pin_memory=True",
            "images.to(clock.DEVICE)": "images.to(clock.DEVICE, non_blocking=True)",
            "labels.to(clock.DEVICE)": "labels.to(clock.DEVICE, non_blocking=True)",
        }
    ),
    "synchronisation": Variant({"total += loss.item()": "total += loss"}),
    # kornia draws its parameters on the host, so the graph holds all but the augmentation.
    "launch_bound": Variant(GRAPHED_UPDATE),
    "batch_size": Variant({"else 48": "else 96"}, work=2),
    "mixed_precision": under_autocast("model.forward"),
    "copies": CHANNELS_LAST,
}

PLANS = {"augmented_classifier": Plan(VARIANTS, turns=4, steps=6, edits=LONGER, gigabytes=16)}
