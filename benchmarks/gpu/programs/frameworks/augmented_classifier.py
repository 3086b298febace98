"""kornia: training torchvision's ResNet-18 on images that are augmented on the GPU. A step is one update."""

import clock
import kornia.augmentation as K
import torch
import torchvision

torch.manual_seed(0)
BATCH = 2 if clock.DEVICE == "cpu" else 48
PIXELS = 32 if clock.DEVICE == "cpu" else 224

photos = torch.randint(0, 256, (256, 3, PIXELS, PIXELS), dtype=torch.uint8)


class Labelled(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * clock.STEPS

    def __getitem__(self, index):
        return photos[index % len(photos)] / 255, index % 100


loader = torch.utils.data.DataLoader(Labelled(), BATCH, shuffle=True)
augment = K.AugmentationSequential(
    K.RandomHorizontalFlip(p=0.5),
    K.RandomAffine(degrees=15, translate=(0.1, 0.1), scale=(0.8, 1.2), p=0.5),
    K.ColorJiggle(0.2, 0.2, 0.2, 0.05, p=0.8),
    K.Normalize(mean=torch.tensor([0.485, 0.456, 0.406]), std=torch.tensor([0.229, 0.224, 0.225])),
    data_keys=["input"],
)
model = torchvision.models.resnet18(num_classes=100).to(clock.DEVICE)
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=1e-4, lr=0.01)


def update(images, labels):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


total = 0.0
clock.gate()
for images, labels in loader:
    images, labels = images.to(clock.DEVICE), labels.to(clock.DEVICE)
    loss = update(augment(images), labels)
    total += loss.item()
    clock.tick()
clock.done(loss)
