"""neuraloperator: its Trainer fits a Fourier neural operator to flows on a grid. A step is one update."""

import clock
import torch
from neuralop import H1Loss, Trainer
from neuralop.data.datasets.tensor_dataset import TensorDataset
from neuralop.models import FNO
from neuralop.training import AdamW
from torch.utils.data import DataLoader

torch.manual_seed(0)
BATCH, GRID, MODES, WIDTH = (2, 16, 8, 8) if clock.DEVICE == "cpu" else (16, 128, 32, 64)

permeability = (torch.rand(BATCH * clock.STEPS, 1, GRID, GRID) < 0.5).float()
loader = DataLoader(TensorDataset(permeability, torch.randn_like(permeability)), batch_size=BATCH, shuffle=True)
model = FNO(n_modes=(MODES, MODES), in_channels=1, out_channels=1, hidden_channels=WIDTH).to(clock.DEVICE)
optimizer = AdamW(model.parameters(), lr=8e-3, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=30)
criterion = H1Loss(d=2)
trainer = Trainer(model=model, n_epochs=1, device=clock.DEVICE)
optimizer.register_step_post_hook(lambda *_: clock.tick())
clock.gate()
trainer.train(loader, test_loaders={}, optimizer=optimizer, scheduler=scheduler, training_loss=criterion)
clock.done(next(model.parameters()))
