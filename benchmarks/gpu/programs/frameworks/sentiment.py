"""skorch: `fit` of a bidirectional LSTM that classifies reviews of 200 tokens. A step is one update."""

import clock
import numpy as np
import torch
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback
from torch import nn

torch.manual_seed(0)
BATCH = 4 if clock.DEVICE == "cpu" else 128
WORDS, LENGTH, WIDTH = (100, 8, 16) if clock.DEVICE == "cpu" else (20_000, 200, 256)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.5)
        self.output = nn.Linear(2 * WIDTH, 2)

    def forward(self, tokens):
        _, (hidden, _) = self.lstm(self.embedding(tokens))
        return self.output(self.dropout(torch.cat([hidden[-2], hidden[-1]], dim=1)))


class Tick(Callback):
    def on_batch_end(self, net, training, **kwargs):
        if training:
            clock.tick()


# skorch holds out a fifth of the reviews, and scores them when the epoch ends.
count = BATCH * clock.STEPS * 5 // 4
random = np.random.default_rng(0)
reviews, labels = random.integers(WORDS, size=(count, LENGTH)), random.integers(2, size=count)
net = NeuralNetClassifier(
    Classifier,
    criterion=nn.CrossEntropyLoss,
    optimizer=torch.optim.Adam,
    lr=1e-3,
    max_epochs=1,
    batch_size=BATCH,
    iterator_train__shuffle=True,
    callbacks=[Tick()],
    device=clock.DEVICE,
)
clock.gate()
net.fit(reviews, labels)
clock.done(net.module_.output.weight)
