"""torchsde: fitting a latent SDE with a GRU encoder to noisy oscillations of 25 samples. A step is one update."""

import clock
import numpy as np
import torch
import torchsde
from torch import nn

torch.manual_seed(0)
np.random.seed(0)
BATCH = 4 if clock.DEVICE == "cpu" else 512
SAMPLES, CHANNELS, LATENT, CONTEXT, WIDTH = 25, 3, 8, 64, 128
INTERVAL, NOISE = 1 / 32, 0.1


def network(inputs):
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), nn.Softplus(), nn.Linear(WIDTH, WIDTH), nn.Softplus(), nn.Linear(WIDTH, LATENT)
    )


class LatentSDE(nn.Module):
    sde_type, noise_type = "ito", "diagonal"

    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(CHANNELS, CONTEXT)
        self.start = nn.Linear(CONTEXT, 2 * LATENT)
        self.posterior, self.prior = network(LATENT + CONTEXT), network(LATENT)
        self.slope, self.offset = nn.Parameter(torch.zeros(LATENT)), nn.Parameter(torch.zeros(LATENT))
        self.decoder = nn.Linear(LATENT, CHANNELS)

    def context_at(self, t):
        return self.context[torch.searchsorted(times, t)]

    def f(self, t, y):
        return self.posterior(torch.cat([y, self.context_at(t)], dim=1))

    def h(self, t, y):
        return self.prior(y)

    def g(self, t, y):
        return torch.sigmoid(self.slope * y + self.offset)

    def forward(self, series):
        # The encoder reads backwards, so that the context at a time sums up what follows it.
        self.context = self.encoder(series.flip(0))[0].flip(0)
        mean, log_scale = self.start(self.context[0]).chunk(2, dim=1)
        start = mean + log_scale.exp() * torch.randn_like(mean)
        path, path_divergence = torchsde.sdeint(self, start, times, method="euler", dt=INTERVAL, logqp=True)
        misfit = 0.5 * ((self.decoder(path) - series) / NOISE).square().sum((0, 2))
        start_divergence = (0.5 * (mean.square() + (2 * log_scale).exp() - 1) - log_scale).sum(1)
        return (misfit + start_divergence + path_divergence.sum(0)).mean()


times = INTERVAL * torch.arange(SAMPLES, device=clock.DEVICE)
speeds, phases = 10 * torch.rand(2, 1, 8192, CHANNELS, device=clock.DEVICE)
recordings = torch.sin(speeds * times[:, None, None] + phases)
recordings += NOISE * torch.randn_like(recordings)
model = LatentSDE().to(clock.DEVICE)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def update(series):
    loss = model(series)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


clock.gate()
for _ in range(clock.STEPS):
    loss = update(recordings[:, torch.randint(recordings.shape[1], (BATCH,), device=clock.DEVICE)])
    clock.tick()
clock.done(loss)
