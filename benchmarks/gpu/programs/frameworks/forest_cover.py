"""pytorch-tabnet: `fit` of TabNet on a table shaped like Forest Cover Type. A step is one update."""

import clock
import numpy as np
import torch
from pytorch_tabnet.callbacks import Callback
from pytorch_tabnet.tab_model import TabNetClassifier

BATCH = 256 if clock.DEVICE == "cpu" else 1024
COLUMNS, CLASSES = 54, 7


class Tick(Callback):
    def on_batch_end(self, batch, logs=None):
        clock.tick()


random = np.random.default_rng(0)
table = random.standard_normal((BATCH * clock.STEPS, COLUMNS), dtype=np.float32)
cover = table[:, :CLASSES].argmax(1)
classifier = TabNetClassifier(
    n_d=32,
    n_a=32,
    n_steps=3,
    optimizer_fn=torch.optim.Adam,
    optimizer_params={"lr": 2e-2},
    seed=0,
    device_name=clock.DEVICE,
)
clock.gate()
classifier.fit(table, cover, max_epochs=1, callbacks=[Tick()], compute_importance=False, batch_size=BATCH)
clock.done(classifier.network.tabnet.final_mapping.weight)
