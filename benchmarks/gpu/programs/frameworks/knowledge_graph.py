"""PyKEEN: training TransE with negative sampling, on as many entities as YAGO3-10 has. A step is one update."""

import clock
import torch
from pykeen.losses import NSSALoss
from pykeen.models import TransE
from pykeen.training import SLCWATrainingLoop, TrainingCallback
from pykeen.triples import CoreTriplesFactory

torch.manual_seed(0)
BATCH = 8 if clock.DEVICE == "cpu" else 1024
ENTITIES, RELATIONS, WIDTH, NEGATIVES = (100, 5, 16, 4) if clock.DEVICE == "cpu" else (123_182, 37, 512, 256)


class Tick(TrainingCallback):
    def post_batch(self, epoch, batch, **kwargs):
        clock.tick()


columns = [torch.randint(count, (BATCH * clock.STEPS,)) for count in (ENTITIES, RELATIONS, ENTITIES)]
triples = CoreTriplesFactory.create(torch.stack(columns, dim=1), num_entities=ENTITIES, num_relations=RELATIONS)
model = TransE(triples_factory=triples, embedding_dim=WIDTH, loss=NSSALoss(), random_seed=0).to(clock.DEVICE)
loop = SLCWATrainingLoop(
    model=model,
    triples_factory=triples,
    optimizer=torch.optim.Adam(model.get_grad_params(), lr=1e-3),
    negative_sampler_kwargs={"num_negs_per_pos": NEGATIVES},
)
clock.gate()
loop.train(triples_factory=triples, num_epochs=1, batch_size=BATCH, callbacks=Tick())
clock.done(model.relation_representations[0]())
