"""The changes to try on `frameworks/spline_flow.py`."""

from benchmarks.gpu.programs.edits import (
    GRAPHED,
    TF32,
    before_the_loop,
    capturable,
    larger_batches,
    optimizer,
    pinned,
    workers,
)
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    # zuko turns off the checks of torch.distributions, so the step reads nothing.
    "launch_bound": Variant(
        capturable("1e-3")
        | {"rows.to(clock.DEVICE))": "rows.to(clock.DEVICE)).clone()"}
        | before_the_loop(GRAPHED + "update = graphed(update)")
    ),
    # Only the networks that give the splines their knots. The splines need float32.
    "mixed_precision": Variant(
        before_the_loop("""
for layer in flow.transform.transforms:
    layer.hyper.forward = torch.autocast(clock.DEVICE, torch.bfloat16)(layer.hyper.forward)
    layer.hyper.register_forward_hook(lambda _, args, knots: knots.float())""")
    ),
    "fp32_matmul": TF32,
    **larger_batches("512", before='8 if clock.DEVICE == "cpu" else '),
    # The three transforms share their compiled code, for which the first one's input needs a gradient too.
    "elementwise_chain": Variant(
        {"flow().log_prob(rows)": "log_prob(rows)"}
        | before_the_loop("""
@torch.compile(dynamic=False)
def transform(layer, rows):
    return layer().call_and_ladj(rows)
def log_prob(rows):
    rows, total = rows.requires_grad_(), 0
    for layer in flow.transform.transforms:
        rows, log_determinant = transform(layer, rows)
        total = total + log_determinant
    return flow.base().log_prob(rows) + total""")
    ),
    "unfused_optimizer": Variant(optimizer("1e-3", "fused")),
    "host_wait": workers("shuffle=True"),
    "pageable_copy": pinned("shuffle=True", "rows"),
}

PLANS = {"spline_flow": Plan(VARIANTS, turns=4, steps=6, gigabytes=9)}
