"""Every global generator is seeded, and albumentations makes one of its own in each loader worker."""

import random

import albumentations as A
import hydra
import numpy as np
import torch
from torch import nn


class Pictures(torch.utils.data.Dataset):
    def __init__(self):
        self.pictures = np.random.rand(32, 8, 8, 3).astype("float32")
        self.augment = A.Compose([A.HorizontalFlip(), A.GaussNoise(p=1)])  # fault

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        return self.augment(image=self.pictures[index])["image"].flatten(), index % 2


@hydra.main(version_base=None)
def main(config):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = nn.Linear(192, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for pictures, labels in torch.utils.data.DataLoader(Pictures(), 8, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pictures), labels).backward()
        optimizer.step()


main()
