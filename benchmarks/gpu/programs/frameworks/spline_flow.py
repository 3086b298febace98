"""zuko: fitting a neural spline flow to a table with as many columns as MiniBooNE has. A step is one update."""

import clock
import torch
import zuko

torch.manual_seed(0)
BATCH = 8 if clock.DEVICE == "cpu" else 512
COLUMNS = 43

table = torch.randn(BATCH * clock.STEPS, COLUMNS).tanh() @ torch.randn(COLUMNS, COLUMNS)
table = (table - table.mean(0)) / table.std(0)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(table), BATCH, shuffle=True)
flow = zuko.flows.NSF(COLUMNS, transforms=3, hidden_features=[256] * 3).to(clock.DEVICE)
optimizer = torch.optim.Adam(flow.parameters(), lr=1e-3)


def update(rows):
    loss = -flow().log_prob(rows).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


losses = []
clock.gate()
for (rows,) in loader:
    losses.append(update(rows.to(clock.DEVICE)))
    clock.tick()
clock.done(torch.stack(losses).mean())
