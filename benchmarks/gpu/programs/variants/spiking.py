"""The changes to try on `frameworks/spiking.py`."""

from benchmarks.gpu.programs.edits import (
    CUDNN_BENCHMARK,
    GRAPHED_UPDATE,
    before_the_loop,
    capturable,
    optimizer,
    under_autocast,
)
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "launch_bound": Variant(capturable("1e-2") | GRAPHED_UPDATE),
    "batch_size": Variant({"else 128": "else 512"}, work=4),
    # One time step. The eager call gives the membranes their shapes, and with gradients the first step is as the rest.
    "elementwise_chain": Variant(
        {"utils.reset(net)\n": "utils.reset(net)\n    for n in 2, 5, 8:\n        net[n].mem.requires_grad_()\n"}
        | before_the_loop("""
net(torch.zeros(BATCH, 1, 28, 28, device=clock.DEVICE))
layers = list(net)
@torch.compile(dynamic=False)
def time_step(signal):
    for layer in layers:
        signal = layer(signal)
    return signal
net.forward = time_step""")
    ),
    "unfused_optimizer": Variant(optimizer("1e-2", "fused")),
    "mixed_precision": under_autocast("simulate"),
    "cudnn_benchmark": CUDNN_BENCHMARK,
    "synchronisation": Variant({"loss.item()": "loss"}),
}

PLANS = {"spiking": Plan(VARIANTS, turns=4, steps=5, gigabytes=8)}
