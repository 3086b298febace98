"""The changes to try on `frameworks/neural_ode.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, capturable, larger_batches
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "launch_bound": Variant(
        capturable("1e-3")
        | {
            "clock.gate()\nfor _ in range(clock.STEPS):\n": f"{GRAPHED}def update():\n",
            "    clock.tick()\n": """    return loss.detach()
update = graphed(update, moves_reads_out=True)
for _ in range(clock.STEPS):
    loss = update()
    clock.tick()
""",
        }
    ),
    **larger_batches("512", (4, 8)),
}

PLANS = {"neural_ode": Plan(VARIANTS, gigabytes=4)}
