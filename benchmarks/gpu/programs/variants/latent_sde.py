"""The changes to try on `frameworks/latent_sde.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, TF32, before_the_loop, capturable, larger_batches, optimizer
from benchmarks.gpu.variant_runs import Plan, Variant

# The solver compares times in Python, and each comparison on the GPU is a read.
TIMES_ON_THE_HOST = "times = times.cpu()\n"

VARIANTS = {
    # torchsde's Brownian motion seeds a new generator for each draw, which a graph cannot hold. Euler's method asks
    # for each interval once, so independent draws have the same distribution.
    "launch_bound": Variant(
        capturable("1e-3")
        | {"logqp=True": "logqp=True, bm=Increments()"}
        | before_the_loop(
            GRAPHED
            + TIMES_ON_THE_HOST
            + """
class Increments:
    shape, levy_area_approximation = (BATCH, LATENT + 1), "none"
    def __call__(self, start, end):
        return torch.randn(self.shape, device=clock.DEVICE) * float(end - start) ** 0.5
update = graphed(update)"""
        )
    ),
    # Only the two drifts. The solver's state needs float32.
    "mixed_precision": Variant(
        before_the_loop("""
for drift in model.posterior, model.prior:
    drift.forward = torch.autocast(clock.DEVICE, torch.bfloat16)(drift.forward)
    drift.register_forward_hook(lambda _, args, result: result.float())""")
    ),
    "fp32_matmul": TF32,
    **larger_batches("512", before='4 if clock.DEVICE == "cpu" else '),
    # What the solver evaluates at each time: both drifts, the diffusion, and the rate of the divergence.
    "elementwise_chain": Variant(
        before_the_loop("""
from torchsde._core.base_sde import SDELogqp
from torchsde._core.misc import stable_division
@torch.compile(dynamic=False)
def coefficients(state, context):
    y = state[:, :-1]
    drift, diffusion = model.posterior(torch.cat([y, context], dim=1)), model.g(None, y)
    rate = 0.5 * stable_division(drift - model.prior(y), diffusion).square().sum(1, keepdim=True)
    return torch.cat([drift, rate], dim=1), torch.nn.functional.pad(diffusion, (0, 1))
SDELogqp.f_and_g_diagonal = lambda self, t, state: coefficients(state, model.context_at(t))""")
    ),
    "unfused_optimizer": Variant(optimizer("1e-3", "fused")),
    "synchronisation": Variant(before_the_loop(TIMES_ON_THE_HOST)),
}

PLANS = {"latent_sde": Plan(VARIANTS, turns=4, steps=4, gigabytes=11)}
