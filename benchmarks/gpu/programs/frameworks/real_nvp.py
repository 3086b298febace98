"""normflows: fitting a Real NVP to two moons. A step is one update, and calls each coupling layer's network in turn."""

import clock
import normflows
import torch

torch.manual_seed(0)
flows = []
for _ in range(16):
    network = normflows.nets.MLP([1, 64, 64, 2], init_zeros=True)
    flows += [normflows.flows.AffineCouplingBlock(network), normflows.flows.Permute(2, mode="swap")]
model = normflows.NormalizingFlow(normflows.distributions.base.DiagGaussian(2), flows).to(clock.DEVICE)
points = normflows.distributions.TwoMoons().sample(512).to(clock.DEVICE)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-4)

clock.gate()
for _ in range(clock.STEPS):
    optimizer.zero_grad()
    loss = model.forward_kld(points)
    loss.backward()
    optimizer.step()
    clock.tick()
clock.done(loss)
