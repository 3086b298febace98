"""snnTorch: training a spiking convolutional network on digits over 25 time steps. A step is one update."""

import clock
import snntorch as snn
import snntorch.functional as SF
import torch
from snntorch import surrogate, utils
from torch import nn

torch.manual_seed(0)
BATCH = 2 if clock.DEVICE == "cpu" else 128
TIME_STEPS = 3 if clock.DEVICE == "cpu" else 25

count = BATCH * clock.STEPS
digits = torch.utils.data.TensorDataset(torch.rand(count, 1, 28, 28), torch.randint(10, (count,)))
loader = torch.utils.data.DataLoader(digits, BATCH, shuffle=True)
neuron = {"beta": 0.5, "spike_grad": surrogate.fast_sigmoid(slope=25), "init_hidden": True}
net = nn.Sequential(
    nn.Conv2d(1, 12, 5),
    nn.MaxPool2d(2),
    snn.Leaky(**neuron),
    nn.Conv2d(12, 64, 5),
    nn.MaxPool2d(2),
    snn.Leaky(**neuron),
    nn.Flatten(),
    nn.Linear(64 * 4 * 4, 10),
    snn.Leaky(**neuron, output=True),
).to(clock.DEVICE)
criterion = SF.ce_rate_loss()
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)


def simulate(images):
    utils.reset(net)
    return torch.stack([net(images)[0] for _ in range(TIME_STEPS)])


def update(images, labels):
    loss = criterion(simulate(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


history = []
clock.gate()
for images, labels in loader:
    loss = update(images.to(clock.DEVICE), labels.to(clock.DEVICE))
    history.append(loss.item())
    clock.tick()
clock.done(net[0].weight)
