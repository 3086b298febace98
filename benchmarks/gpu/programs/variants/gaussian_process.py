"""The changes to try on `frameworks/gaussian_process.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, before_the_loop, capturable, optimizer
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "launch_bound": Variant(
        capturable("0.01")
        | {
            """        optimizer.zero_grad()
        loss = -objective(model(inputs), targets)
        loss.backward()
        optimizer.step()
""": "        loss = update(inputs, targets)\n"
        }
        | before_the_loop(f"""{GRAPHED}
def update(inputs, targets):
    optimizer.zero_grad()
    loss = -objective(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.detach()
update = graphed(update, moves_reads_out=True)
""")
    ),
    "batch_size": Variant({"1024": "8192"}, says="8 times as large", work=8),
    "unfused_optimizer": Variant(optimizer("0.01", "fused")),
}

PLANS = {"gaussian_process": Plan(VARIANTS, gigabytes=4)}
