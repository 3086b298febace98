"""The changes to try on `frameworks/image_retrieval.py`."""

from benchmarks.gpu.programs.edits import (
    CHANNELS_LAST,
    CUDNN_BENCHMARK,
    TF32,
    before_the_loop,
    larger_batches,
    optimizer,
    pinned,
    under_autocast,
    workers,
)
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    # The miner's lists of pairs change their length, so the graphs hold only the network's two passes.
    "launch_bound": Variant(
        before_the_loop("""
if clock.DEVICE == "cuda":
    torch.cuda.make_graphed_callables(model, (torch.rand(BATCH, 3, PIXELS, PIXELS, device=clock.DEVICE),))""")
    ),
    "mixed_precision": under_autocast("model.forward", gives_float32=True),
    "fp32_matmul": TF32,
    **larger_batches("24", before='8 if clock.DEVICE == "cpu" else '),
    # The 15 of the 18 blocks at the three finest resolutions. Their stochastic depth is left out, since each block
    # has its own rate and would compile anew.
    "elementwise_chain": Variant(
        before_the_loop("""
for stage in 1, 3, 5:
    for block in model.features[stage]:
        block.block = torch.compile(block.block, dynamic=False)""")
    ),
    "unfused_optimizer": Variant(optimizer("1e-4", "fused")),
    "copies": CHANNELS_LAST,
    "cudnn_benchmark": CUDNN_BENCHMARK,
    "host_wait": workers("sampler=sampler"),
    "pageable_copy": pinned("sampler=sampler", "images", "labels"),
    # The same miner and loss, with masks for the lists of pairs.
    "synchronisation": Variant(
        {
            "criterion(embeddings, labels, miner(embeddings, labels))": "mined_loss(embeddings, labels)",
            'print(f"loss: {loss.item():.3f}")': "history.append(loss.detach())",
        }
        | before_the_loop("""
history = []
def soft_maximum(values, mask, scale):
    return torch.nn.functional.pad((scale * values).masked_fill(~mask, -torch.inf), (0, 1)).logsumexp(1) / scale
def mined_loss(embeddings, labels):
    unit = torch.nn.functional.normalize(embeddings)
    similarity, other = unit @ unit.T, labels[:, None] != labels
    same = ~other & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    with torch.no_grad():
        positive = same & (similarity - miner.epsilon < similarity.masked_fill(~other, -torch.inf).amax(1, True))
        negative = other & (similarity + miner.epsilon > similarity.masked_fill(~same, torch.inf).amin(1, True))
    excess = similarity - criterion.base
    return (soft_maximum(-excess, positive, criterion.alpha) + soft_maximum(excess, negative, criterion.beta)).mean()
""")
    ),
}

PLANS = {"image_retrieval": Plan(VARIANTS, turns=4, steps=4, gigabytes=62)}
