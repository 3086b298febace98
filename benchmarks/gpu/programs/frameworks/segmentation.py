"""MONAI on Ignite: training SegResNet on crops of 3D scans, which four workers augment. A step is one update."""

import clock
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer
from monai.losses import DiceLoss
from monai.networks.nets import SegResNet
from monai.transforms import Compose, RandFlipd, RandShiftIntensityd, RandSpatialCropd

torch.manual_seed(0)
BATCH = 2
CROP = 16 if clock.DEVICE == "cpu" else 96

scans = [
    {"image": torch.randn(4, 112, 112, 112), "label": (torch.rand(3, 112, 112, 112) < 0.1).float()} for _ in range(4)
]
augment = Compose(
    [
        RandSpatialCropd(["image", "label"], roi_size=CROP),
        RandFlipd(["image", "label"], prob=0.5, spatial_axis=0),
        RandShiftIntensityd("image", offsets=0.1, prob=0.5),
    ]
).set_random_state(0)
dataset = Dataset(scans * (BATCH * clock.STEPS // len(scans)), augment)
loader = DataLoader(dataset, batch_size=BATCH, shuffle=True, num_workers=4)
network = SegResNet(in_channels=4, out_channels=3, init_filters=16, dropout_prob=0.2).to(clock.DEVICE)
trainer = SupervisedTrainer(
    device=torch.device(clock.DEVICE),
    max_epochs=1,
    train_data_loader=loader,
    network=network,
    optimizer=torch.optim.Adam(network.parameters(), weight_decay=1e-5, lr=1e-4),
    loss_function=DiceLoss(sigmoid=True, squared_pred=True),
)
trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: clock.tick())
clock.gate()
trainer.run()
clock.done(next(network.parameters()))
