"""pytorch-metric-learning: training ConvNeXt-T with the multi-similarity miner and loss. A step is one update."""

import clock
import numpy as np
import torch
import torchvision
from pytorch_metric_learning import losses, miners, samplers

torch.manual_seed(0)
np.random.seed(0)
BATCH = 8 if clock.DEVICE == "cpu" else 24
PIXELS = 32 if clock.DEVICE == "cpu" else 224

photos, classes = torch.randint(256, (800, 3, PIXELS, PIXELS), dtype=torch.uint8), torch.arange(800) % 100
sampler = samplers.MPerClassSampler(classes, m=4, batch_size=BATCH, length_before_new_iter=BATCH * clock.STEPS)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(photos, classes), BATCH, sampler=sampler)
model = torchvision.models.convnext_tiny(num_classes=128).to(clock.DEVICE)
miner = miners.MultiSimilarityMiner()
criterion = losses.MultiSimilarityLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

clock.gate()
for number, (images, labels) in enumerate(loader):
    images, labels = images.to(clock.DEVICE), labels.to(clock.DEVICE)
    optimizer.zero_grad()
    embeddings = model(images / 255)
    loss = criterion(embeddings, labels, miner(embeddings, labels))
    loss.backward()
    optimizer.step()
    if number % 20 == 0:
        print(f"loss: {loss.item():.3f}")
    clock.tick()
clock.done(loss)
