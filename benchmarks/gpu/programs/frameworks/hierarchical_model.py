"""Pyro: variational inference for a logistic regression with weights for each group. A step is one `svi.step`."""

import clock
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

pyro.set_rng_seed(0)
ROWS = 2000 if clock.DEVICE == "cpu" else 2_000_000
GROUPS, FEATURES = 5000, 16


def model(features, group, outcome):
    zeros = features.new_zeros(FEATURES)
    centre = pyro.sample("centre", dist.Normal(zeros, 1.0).to_event(1))
    spread = pyro.sample("spread", dist.HalfNormal(zeros + 1).to_event(1))
    with pyro.plate("groups", GROUPS):
        weights = pyro.sample("weights", dist.Normal(centre, spread).to_event(1))
    logits = (weights[..., group, :] * features).sum(-1)
    with pyro.plate("rows", len(features)):
        pyro.sample("outcome", dist.Bernoulli(logits=logits), obs=outcome)


features = torch.randn(ROWS, FEATURES, device=clock.DEVICE)
group = torch.randint(0, GROUPS, (ROWS,), device=clock.DEVICE)
outcome = torch.bernoulli(features[:, 0].sigmoid())
guide = AutoNormal(model)
elbo = Trace_ELBO(num_particles=16, vectorize_particles=True, max_plate_nesting=1)
svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), elbo)
losses = []
clock.gate()
for _ in range(2 * clock.STEPS):
    losses.append(svi.step(features, group, outcome))
    clock.tick()
clock.done(torch.tensor(losses))
