"""torchvision: training Faster R-CNN on images with a few boxes each, from a DataLoader. A step is one update."""

import clock
import torch
from torchvision import tv_tensors
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.transforms import v2

torch.manual_seed(0)
BATCH, CLASSES = 2, 5
SHORT_SIDE = 64 if clock.DEVICE == "cpu" else 800


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.images = torch.randint(0, 256, (16, 3, 480, 640), dtype=torch.uint8)
        self.augment = v2.Compose([v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])

    def __len__(self):
        return BATCH * clock.STEPS

    def __getitem__(self, index):
        count = 1 + index % 7
        corners = 250 * torch.rand(count, 2)
        boxes = torch.cat([corners, corners + 40 + 180 * torch.rand(count, 2)], dim=1)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(480, 640)),
            "labels": torch.randint(1, CLASSES, (count,)),
        }
        return self.augment(tv_tensors.Image(self.images[index % len(self.images)]), target)


def as_lists(samples):
    return tuple(zip(*samples, strict=True))


loader = torch.utils.data.DataLoader(Photos(), batch_size=BATCH, shuffle=True, collate_fn=as_lists)
model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=CLASSES, min_size=SHORT_SIDE)
model.to(clock.DEVICE).train()
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4, lr=1e-3)
warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.001, total_iters=500)
history = []
clock.gate()
for images, targets in loader:
    images = [image.to(clock.DEVICE) for image in images]
    targets = [{name: value.to(clock.DEVICE) for name, value in target.items()} for target in targets]
    loss = sum(model(images, targets).values())
    history.append(loss.item())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    warm_up.step()
    clock.tick()
clock.done(loss)
