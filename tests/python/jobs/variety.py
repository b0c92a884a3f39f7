"""variety.py OUT [STOP]: tiny runs that between them use every setting of a run's identity.

With STOP, each ends early with a checkpoint. The script runs on every release, and fixtures hold
its runs, so add cases and never change one.
"""

import contextlib
import sys
from pathlib import Path

import isotrain
import torch
from helpers import Small, points
from isotrain import DataLoader, Runner, Scheduler
from torch import nn
from torch.optim import lr_scheduler


class Labelled:
    data = points()
    flag = tuple(index % 2 for index in range(48))
    targets = tuple(int(label) for _, label in data)
    fingerprint = "the first edition"

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.maker, self.critic = nn.Linear(5, 5), nn.Linear(5, 1)

    def train_step(self, batch, optimizer, phase):
        fake = self.critic(self.maker(torch.randn_like(batch[0])))
        if phase == "maker":
            return nn.functional.softplus(-fake).mean()
        return nn.functional.softplus(fake).mean() + self.critic(batch[0]).square().mean()


def own_sgd():
    groups = {"head.": {"lr_mult": 0.5, "decay_mult": 0}}
    sgd = isotrain.SGD(
        0.1, 0.9, nesterov=True, weight_decay=1e-4, groups=groups, decay_biases_and_norms=False
    )
    hooks = [
        Scheduler("cosine", end=0.01),
        isotrain.Ema(0.9),
        isotrain.EarlyStopping("loss", 5, min_delta=1e-5),
    ]
    options = {"hooks": hooks, "keep_best": "accuracy", "clip_norm": 0.5, "clip_value": 1}
    return Small(0.2), sgd, options, [DataLoader(points(), 12, seed=7), DataLoader(points(), 20)]


def own_adam_in_bf16():
    model = Small(0.2)
    model.head.bias.requires_grad_(False)
    options = {"precision": "bf16", "seed": 3, "on_non_finite": "skip", "bucket_cap_mb": 0.0001}
    return model, isotrain.AdamW(1e-3, eps=1e-7), options, DataLoader(Labelled(), 12)


def torchs_with_schedulers():
    model = Small(0.2)
    groups = [{"params": model.body.parameters()}, {"params": model.head.parameters(), "lr": 1e-5}]
    adamw = torch.optim.AdamW(groups, 0.01, amsgrad=True)
    schedulers = [lr_scheduler.MultiStepLR(adamw, [2]), lr_scheduler.ExponentialLR(adamw, 0.9)]
    options = {"scheduler": schedulers, "settings": {"sizes": [8, 3]}, "broadcast_buffers": True}
    return model, adamw, options, DataLoader(points(), 12, shuffle=False)


def two_on_one_loss():
    model = Small()
    optimizers = {
        "body": torch.optim.SGD(model.body.parameters(), 0.1),
        "head": torch.optim.Adam(model.head.parameters()),
    }
    data = Labelled()
    data.flag = None
    return model, optimizers, {}, DataLoader(data, 12, balanced=True)


def mmcvs_dicts():
    lr_config = {"policy": "step", "step": [3], "warmup": "linear", "warmup_iters": 2}
    optimizer = {"type": "SGD", "lr": 0.1, "momentum": 0.9}
    return Small(), optimizer, {"lr_config": lr_config}, DataLoader(points(), 12)


def two_phases():
    model = Gan()
    optimizers = {
        "critic": isotrain.Adam(0.01),
        "maker": torch.optim.Adam(model.maker.parameters()),
    }
    hooks = [Scheduler("cosine", end=0.1, phase="critic")]
    return model, optimizers, {"hooks": hooks}, DataLoader(points(), 12)


CASES = [
    own_sgd,
    own_adam_in_bf16,
    torchs_with_schedulers,
    two_on_one_loss,
    mmcvs_dicts,
    two_phases,
]


def train(case, out, **more):
    model, optimizer, options, loaders = case()
    options |= {"max_iters": 5, "shards": 3, "work_dir": Path(out, case.__name__)} | more
    Runner(model, optimizer, **options).run(loaders)
    return model


if __name__ == "__main__":
    for case in CASES:
        with contextlib.suppress(isotrain.Interrupted):
            train(case, sys.argv[1], time_limit=1e-9 if sys.argv[2:] else None)
