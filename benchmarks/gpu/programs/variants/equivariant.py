"""The changes to try on `frameworks/equivariant.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, before_the_loop, capturable, larger_batches, optimizer
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "launch_bound": Variant(
        capturable("1e-3")
        | {
            """        loss = error(network)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
""": "        loss = update()\n"
        }
        | before_the_loop(f"""{GRAPHED}
@graphed
def update():
    optimizer.zero_grad()
    loss = error(network)
    loss.backward()
    optimizer.step()
    return loss.detach()
""")
    ),
    **larger_batches("4096", (4, 8)),
    "unfused_optimizer": Variant(optimizer("1e-3", "fused")),
    "evaluation": Variant({"for _ in range(3))": "for _ in range(3 * (_epoch == 0)))"}, is_about_run=True),
}

PLANS = {"equivariant": Plan(VARIANTS, steps=7, long_turn=50, gigabytes=6)}
