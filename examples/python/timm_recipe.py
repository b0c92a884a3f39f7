"""A timm recipe: RandAugment, repeated augmentation, Mixup and CutMix, and a moving average.

    isotrain launch --nproc 2 timm_recipe.py runs/timm DATA

DATA has the folders `train` and `val`, each with a folder of photos for every class.
"""

import sys
from pathlib import Path
from typing import Any

import isotrain
import timm
import torch
from timm.data.distributed_sampler import RepeatAugSampler
from timm.data.mixup import Mixup
from timm.data.transforms_factory import create_transform
from timm.scheduler.cosine_lr import CosineLRScheduler
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

EPOCHS, SIZE = 3, 48
work_dir, data = map(Path, sys.argv[1:])

torch.manual_seed(0)
augment = create_transform(SIZE, is_training=True, auto_augment="rand-m7", re_prob=0.25)
train, val = ImageFolder(data / "train", augment), ImageFolder(data / "val", create_transform(SIZE))
model = timm.create_model("resnet10t", num_classes=len(train.classes), drop_path_rate=0.05)
mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=len(train.classes))


def repeating(shard: int, shards: int) -> RepeatAugSampler:
    return RepeatAugSampler(train, num_replicas=shards, rank=shard, selected_round=0)


def train_step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    images, soft_labels = mixup(*batch)
    return nn.functional.cross_entropy(model(images), soft_labels)


def val_step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
    images, labels = batch
    return {"log_vars": {"accuracy": (model(images).argmax(1) == labels).float().mean()}}


class NoMixupAtTheEnd(isotrain.Hook):
    def before_train_epoch(self, runner: isotrain.Runner) -> None:
        mixup.mixup_enabled = not self.is_last_epoch(runner)


optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
isotrain.Runner(
    model,
    optimizer,
    step=train_step,
    val_step=val_step,
    scheduler=CosineLRScheduler(optimizer, EPOCHS, warmup_t=1, warmup_lr_init=2e-4),
    hooks=[isotrain.Ema(0.8, validate=True), NoMixupAtTheEnd()],
    keep_best="accuracy",
    max_epochs=EPOCHS,
    shards=4,
    work_dir=work_dir,
    checkpoint_every=3,
).run(
    [
        isotrain.DataLoader(train, 48, sampler=repeating, num_workers=1),
        isotrain.DataLoader(val, 64),
    ]
)
