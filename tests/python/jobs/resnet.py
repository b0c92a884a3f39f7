"""resnet.py OUT WORKERS KILL_AT: torchvision's ResNet-18, with draws from all three generators."""

import random
import sys

import isotrain
import numpy as np
import torch
import torchvision
from helpers import KillOnceSaved
from PIL import Image
from torchvision import transforms


class Photos:
    augment = transforms.Compose(
        [transforms.RandomResizedCrop(32), transforms.ColorJitter(0.4), transforms.ToTensor()]
    )

    def __len__(self):
        return 38

    def __getitem__(self, index):
        pixels = np.random.default_rng(index).integers(0, 256, (40, 48, 3), np.uint8)
        image = self.augment(Image.fromarray(pixels[:, :: random.choice([1, -1])]))
        return image + np.random.normal(0, 0.1), index % 4


def step(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0] * random.uniform(0.9, 1.1)), batch[1])


out, workers, kill_at = sys.argv[1], *map(int, sys.argv[2:])
torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=4)
sgd = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
cosine = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 6)
runner = isotrain.Runner(
    model, sgd, step=step, scheduler=cosine, max_iters=6, shards=3, work_dir=out, checkpoint_every=4
)
runner.register_hook(KillOnceSaved(kill_at))
loader = isotrain.DataLoader(Photos(), 11, num_workers=workers)
runner.run([loader, loader])
