"""The changes to try on `frameworks/knowledge_graph.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, LONGER, before_the_loop, capturable, optimizer
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    # The library's loop reads the loss twice, and gives the entities a new tensor when it normalises them.
    "launch_bound": Variant(
        capturable("1e-3")
        | before_the_loop(f"""{GRAPHED}
@graphed
def update(batch):
    loop.optimizer.zero_grad()
    loop._process_batch(batch, 0, BATCH).backward()
    loop.optimizer.step()
    entities = model.entity_representations[0]._embeddings.weight.data
    torch.nn.functional.normalize(entities, out=entities)
def train_epoch(batches, **_):
    for batch in batches:
        update(batch)
        clock.tick()
    return 0.0
loop._train_epoch, loop.automatic_memory_optimization = train_epoch, False""")
    ),
    "batch_size": Variant({"else 1024": "else 2048"}, work=2),
    # TransE's lookups and its distance, as one function.
    "elementwise_chain": Variant(
        before_the_loop("""
@torch.compile(dynamic=False)
def score(entities, relations, batch):
    lookup = torch.nn.functional.embedding
    difference = lookup(batch[:, 0], entities) + lookup(batch[:, 1], relations) - lookup(batch[:, 2], entities)
    return -difference.abs().sum(-1, keepdim=True)
tables = [part[0]._embeddings.weight for part in (model.entity_representations, model.relation_representations)]
model.score_hrt = lambda batch, mode: score(*tables, batch)""")
    ),
    "unfused_optimizer": Variant(optimizer("1e-3", "fused")),
    "host_wait": Variant({"batch_size=BATCH": "batch_size=BATCH, num_workers=4"}, skip=9),
    # Without the check that the loss is finite. The sum of the losses is read when the epoch ends.
    "synchronisation": Variant(
        before_the_loop("""
def forward_pass(batch, start, stop, *_, **__):
    loss = loop._process_batch(batch, start, stop)
    loss.backward()
    model.post_forward_pass()
    return loss.detach()
loop._forward_pass = forward_pass""")
    ),
}

PLANS = {"knowledge_graph": Plan(VARIANTS, turns=4, steps=8, forks=False, edits=LONGER, gigabytes=22)}
