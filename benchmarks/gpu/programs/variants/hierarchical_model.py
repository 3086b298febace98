"""The changes to try on `frameworks/hierarchical_model.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, before_the_loop
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    "launch_bound": Variant(
        {
            '"lr": 0.01': '"lr": 0.01, "capturable": clock.DEVICE == "cuda"',
            "svi.step(features, group, outcome)": "update()",
        }
        | before_the_loop(f"""{GRAPHED}
pyro.enable_validation(False)
def update():
    loss = svi.step(features, group, outcome)
    # Pyro leaves new tensors of zeros, to which a graph would go on adding after they are freed.
    guide.zero_grad()
    return loss
update = graphed(update, moves_reads_out=True)""")
    ),
    "elementwise_chain": Variant(
        {
            "(weights[..., group, :] * features).sum(-1)": "predict(weights, group, features)",
            "def model(": """@torch.compile(dynamic=False)
def predict(weights, group, features):
    return (weights[..., group, :] * features).sum(-1)
def model(""",
        }
    ),
    "synchronisation": Variant(before_the_loop("pyro.enable_validation(False)"), says="distribution.py"),
    "unfused_optimizer": Variant({'"lr": 0.01': '"lr": 0.01, "fused": True'}),
}

PLANS = {"hierarchical_model": Plan(VARIANTS, turns=7, steps=10, gigabytes=24)}
