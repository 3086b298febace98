"""The changes to try on `frameworks/private_training.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, LONGER, TF32, before_the_loop, capturable, optimizer, under_autocast
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    # A graph needs one shape, so batches are padded with samples that have no gradient. Two in 1,000 do not fit.
    "launch_bound": Variant(
        capturable("1e-3")
        | {
            """    optimizer.zero_grad()
    loss = criterion(model(images), labels)
    loss.backward()
    optimizer.step()
""": "    loss = padded_update(images, labels)\n"
        }
        | before_the_loop(f"""{GRAPHED}
account, optimizer.step_hook = optimizer.step_hook, None
def update(images, labels):
    optimizer.zero_grad(set_to_none=True)
    loss = torch.nn.functional.cross_entropy(model(images), labels, reduction="sum") / len(labels)
    loss.backward()
    optimizer.step()
    return loss.detach()
replay, pad = graphed(update), torch.nn.functional.pad
def padded_update(images, labels):
    if (room := 5 * BATCH // 4 - len(labels)) < 0:
        loss = update(images, labels)
    else:
        loss = replay(pad(images, 7 * (0,) + (room,)), pad(labels, (0, room), value=criterion.ignore_index))
    account(optimizer)
    return loss
""")
    ),
    "mixed_precision": under_autocast("model.forward", gives_float32=True),
    "fp32_matmul": TF32,
    "batch_size": Variant({"else 128": "else 512"}, work=4),
    "unfused_optimizer": Variant(optimizer("1e-3", "fused")),
    # Four workers have eight batches ready when a turn begins.
    "host_wait": Variant({"batch_size=BATCH": "batch_size=BATCH, num_workers=4"}, skip=9),
    "synchronisation": Variant({"loss.item()": "loss.detach()"}),
}

PLANS = {"private_training": Plan(VARIANTS, warm_up=50, turns=4, steps=6, edits=LONGER, gigabytes=36)}
