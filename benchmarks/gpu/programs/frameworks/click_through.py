"""Torch-RecHub: training a Deep Interest Network to predict clicks from 50 past items. A step is one update."""

import clock
import numpy as np
import torch
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DIN
from torch_rechub.trainers import CTRTrainer
from torch_rechub.utils.data import DataGenerator

torch.manual_seed(0)
BATCH = 8 if clock.DEVICE == "cpu" else 2048
USERS, ITEMS, CATEGORIES, HISTORY = (50, 40, 10, 5) if clock.DEVICE == "cpu" else (190_000, 63_000, 800, 50)
WIDTH = 16


def timed(batches):
    for columns, clicks in batches:
        yield columns, clicks
        clock.tick()


# A fifth of the rows is held out.
count = BATCH * clock.STEPS * 5 // 4
random = np.random.default_rng(0)
items = random.integers(ITEMS, size=(count, HISTORY + 1), dtype=np.int32)
log = {
    "user": random.integers(USERS, size=count),
    "item": items[:, -1],
    "category": items[:, -1] % CATEGORIES,
    "past_items": items[:, :-1],
    "past_categories": items[:, :-1] % CATEGORIES,
}
generator = DataGenerator(log, random.integers(2, size=count))
loader, _, _ = generator.generate_dataloader(split_ratio=[0.8, 0.1], batch_size=BATCH)
model = DIN(
    features=[SparseFeature("user", USERS, WIDTH)],
    history_features=[
        SequenceFeature("past_items", ITEMS, WIDTH, pooling="concat", shared_with="item"),
        SequenceFeature("past_categories", CATEGORIES, WIDTH, pooling="concat", shared_with="category"),
    ],
    target_features=[SparseFeature("item", ITEMS, WIDTH), SparseFeature("category", CATEGORIES, WIDTH)],
    mlp_params={"dims": [256, 128]},
    attention_mlp_params={"dims": [256, 128]},
)
trainer = CTRTrainer(model, optimizer_params={"lr": 1e-3, "weight_decay": 1e-5}, device=clock.DEVICE)

clock.gate()
loss = trainer.train_one_epoch(timed(loader))
clock.done(torch.as_tensor(loss))
