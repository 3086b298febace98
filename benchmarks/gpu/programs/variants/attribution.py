"""The changes to try on `frameworks/attribution.py`."""

from benchmarks.gpu.programs.edits import (
    CHANNELS_LAST,
    CUDNN_BENCHMARK,
    GRAPHED,
    TF32,
    before_the_loop,
    pinned,
    under_autocast,
    workers,
)
from benchmarks.gpu.variant_runs import Plan, Variant

# Captum makes a tensor of its step sizes on the host in each call, and waits for the upload. This stands in for
# editing it to keep them on the GPU.
STEP_SIZES_ON_THE_GPU = """
from unittest import mock
from captum.attr._utils.approximation_methods import approximation_parameters
step_sizes = torch.tensor(approximation_parameters("gausslegendre")[0](50), device=clock.DEVICE)
explain = mock.patch("torch.tensor", lambda _: step_sizes)(explain)
"""

VARIANTS = {
    "launch_bound": Variant(before_the_loop(GRAPHED + STEP_SIZES_ON_THE_GPU + "explain = graphed(explain)")),
    "mixed_precision": under_autocast("model.forward", gives_float32=True),
    "fp32_matmul": TF32,
    # A compiled backward pass would also compute the weights' gradients, which the eager one leaves out.
    "elementwise_chain": Variant(before_the_loop("model.requires_grad_(False).compile(dynamic=False)")),
    "copies": CHANNELS_LAST,
    "cudnn_benchmark": CUDNN_BENCHMARK,
    "host_wait": workers("photos, BATCH"),
    "pageable_copy": pinned("photos, BATCH", "images", "labels"),
    "synchronisation": Variant({".sum(1).cpu()": ".sum(1)"} | before_the_loop(STEP_SIZES_ON_THE_GPU)),
}

PLANS = {"attribution": Plan(VARIANTS, turns=4, steps=6, gigabytes=46)}
