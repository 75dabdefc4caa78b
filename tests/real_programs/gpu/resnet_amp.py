"""ResNet-18 in float16 and channels-last, with a gradient scaler and a loader that pins its batches."""

import torch
from recipes import DEVICE, show_weights
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

model = resnet18(num_classes=10).to(DEVICE, memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
scaler = torch.amp.GradScaler(DEVICE)
data = TensorDataset(torch.randn(64, 3, 64, 64), torch.randint(10, (64,)))
for images, labels in DataLoader(data, batch_size=16, shuffle=True, num_workers=2, pin_memory=True):
    images = images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last)
    with torch.autocast(DEVICE):
        loss = torch.nn.functional.cross_entropy(model(images), labels.to(DEVICE, non_blocking=True))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
show_weights(model)
