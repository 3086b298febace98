"""normflows: scoring points with a Real NVP. A step is one batch, and no module's call holds the whole of it."""

import clock
import normflows
import torch

torch.manual_seed(0)
flows = []
for _ in range(8):
    network = normflows.nets.MLP([1, 64, 64, 2], init_zeros=True)
    flows += [normflows.flows.AffineCouplingBlock(network), normflows.flows.Permute(2, mode="swap")]
model = normflows.NormalizingFlow(normflows.distributions.base.DiagGaussian(2), flows).to(clock.DEVICE).eval()
points = normflows.distributions.TwoMoons().sample(512).to(clock.DEVICE)

clock.gate()
with torch.no_grad():
    for _ in range(3 * clock.STEPS):
        score = model.log_prob(points).mean()
        score.item()
        clock.tick()
clock.done(score)
