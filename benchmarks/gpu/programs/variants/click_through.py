"""The changes to try on `frameworks/click_through.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, TF32, before_the_loop, larger_batches, under_autocast, workers
from benchmarks.gpu.variant_runs import Plan, Variant

# The trainer has no method for one step, so these variants bring their own loop.
UPDATE = """
def update(columns, clicks):
    loss = trainer.criterion(model(columns), clicks.float()) + trainer.reg_loss_fn(model)
    model.zero_grad()
    loss.backward()
    trainer.optimizer.step()
    return loss.detach()
"""
UPLOADED = """
def uploaded(batches):
    for columns, clicks in batches:
        columns = {name: column.to(clock.DEVICE, non_blocking=True) for name, column in columns.items()}
        yield columns, clicks.to(clock.DEVICE, non_blocking=True)
"""
EPOCH = "trainer.train_one_epoch(timed(loader))"


def optimizer_with(setting):
    return {'"lr": 1e-3': f'"lr": 1e-3, {setting}'}


VARIANTS = {
    # The loss is still read in each step.
    "launch_bound": Variant(
        optimizer_with('"capturable": clock.DEVICE == "cuda"')
        | {EPOCH: "np.mean([update(*batch).item() for batch in timed(loader)])"}
        | before_the_loop(GRAPHED + UPDATE + "update = graphed(update)")
    ),
    "mixed_precision": under_autocast("model.forward", gives_float32=True),
    "fp32_matmul": TF32,
    **larger_batches("2048", factors=(2, 4), before='8 if clock.DEVICE == "cpu" else '),
    # The two attention units share their compiled code.
    "elementwise_chain": Variant(
        before_the_loop("""
for unit in model.attention_layers:
    unit.attention.compile(dynamic=False)""")
    ),
    "unfused_optimizer": Variant(optimizer_with('"fused": True')),
    "host_wait": workers("batch_size=BATCH"),
    "pageable_copy": Variant(
        {"timed(loader)": "timed(uploaded(loader))"} | before_the_loop(UPLOADED + "loader.pin_memory = True")
    ),
    # The losses are read when the epoch ends.
    "synchronisation": Variant(
        {EPOCH: "torch.stack([update(*batch) for batch in timed(uploaded(loader))]).mean()"}
        | before_the_loop(UPDATE + UPLOADED)
    ),
}

PLANS = {"click_through": Plan(VARIANTS, turns=4, steps=6, gigabytes=58)}
