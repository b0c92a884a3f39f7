"""planted.py FOLDER FAULT: a small job with one planted fault, or with `none`.

The fault `audits` tries several in one job, and prints what each ends with.
"""

import collections
import itertools
import json
import sys
import time

import isotrain
import torch
from torch import nn

calls = itertools.count()


def by_the_clock():
    return time.time_ns() % 9973 / 9973


class Points(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.fault = fault
        self.x = torch.randn(96, 5, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + torch.rand(5) / 10
        if index == 29:
            x += {"clock-in-data": by_the_clock(), "changed": 1, "nan-in-data": torch.nan}.get(
                self.fault, 0
            )
        if self.fault == "by-worker" and torch.utils.data.get_worker_info():
            x += 1
        return {"x": x, "label": index % 3, "path": f"/tmp/{time.time_ns()}.png"}


class Noise(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.gain = fault, 1.0

    def forward(self, x):
        if self.fault == "nan-once" and is_struck(3) and not next(calls):
            return x * torch.nan
        if self.fault == "nan-on-a-rank" and is_struck(3):
            return x * torch.nan
        if self.fault == "skew-always" and is_struck(3):
            x = x * 1.001
        if self.fault == "skew-once" and is_struck(3) and not next(calls):
            x = x * 1.001
        return x * self.gain + (by_the_clock() if self.fault == "clock-in-layer" else 0)


class Remembering(nn.Module):
    """Each shard has its own of all these, and not all shards have the same attributes."""

    def __init__(self, keeps_rank):
        super().__init__()
        self.recent, self.mean = collections.deque(maxlen=2), torch.zeros(8)
        self.generator = torch.Generator().manual_seed(1)
        self.rank = isotrain.get_dist_info()[0] if keeps_rank else 0

    def forward(self, x):
        shard = isotrain.step_info().shard
        if shard == 1:
            self.turns = getattr(self, "turns", 0) + 1
        noise = torch.rand(shard + 1, generator=self.generator).mean()
        y = x - self.mean + sum(self.recent) + noise + getattr(self, "turns", 0) + self.rank
        self.seen.append(x.detach().std())
        y = y * self.seen[0]
        self.recent.append(x.detach().mean())
        self.mean.lerp_(x.detach().mean(0), 0.5)
        return y


def is_struck(step):
    """On the last rank alone."""
    rank, ranks = isotrain.get_dist_info()
    return rank == ranks - 1 and isotrain.step_info().step + 1 == step


def flip_a_bit(gradient):
    flipped = gradient.clone()
    flipped.view(-1).view(torch.int32)[0] ^= 1 << 12
    return flipped


class OnOneRank(isotrain.Hook):
    def after_train_iter(self, runner):
        if runner.rank == 0:
            runner.model[2].gain *= 0.9


class Emptying(isotrain.Hook):
    def before_run(self, runner):
        runner.model[3][1].seen = []


class Forgetful(isotrain.Hook):
    """It has no `state_dict`."""

    steps = 0

    def before_train_iter(self, runner):
        self.steps += 1
        runner.model[2].gain = 1 / self.steps


def step(model, batch):
    """It takes its batch apart, as many steps do."""
    x = batch.pop("x")
    if model[2].fault == "order-by-rank" and isotrain.get_dist_info()[0]:
        x = model[3](x)
    return nn.functional.cross_entropy(model(x), batch["label"])


def train(folder, fault="none", hooks=(), **options):
    torch.manual_seed(0)
    norm = nn.SyncBatchNorm if options.pop("sync", False) else nn.BatchNorm1d
    model = nn.Sequential(nn.Linear(5, 8), norm(8), Noise(fault), nn.Dropout(0.2), nn.Linear(8, 3))
    if options.pop("stateful", False):
        model[3] = nn.Sequential(model[3], Remembering(options.pop("keeps_rank", False)))
        hooks = [*hooks, Emptying()]
    if options.pop("teacher", False):
        model[2].scale = nn.Parameter(torch.ones(8), requires_grad=False)
        model[2].register_forward_hook(lambda own, _, y: y * own.scale.mul_(0.9).clone())
    if options.pop("rank_noise", False):
        model[2].gain = torch.rand(
            8, generator=torch.Generator().manual_seed(isotrain.get_dist_info()[0])
        )
    if options.pop("closure", False):
        model[2].register_forward_hook(lambda own, _, y: setattr(own, "last", lambda: y))
    if options.pop("late_norm", False):
        model.insert(4, norm(8))
    if fault.startswith("flip"):
        strikes = (lambda: not next(calls)) if fault == "flip-once" else (lambda: True)
        model[0].weight.register_hook(
            lambda own: flip_a_bit(own) if is_struck(3) and strikes() else own
        )
    planted = {"hook-on-one-rank": [OnOneRank()], "forgetful-hook": [Forgetful()]}.get(fault, [])
    options = {"max_iters": 8, "shards": 3, "checkpoint_every": 2, "progress": False} | options
    sgd = torch.optim.SGD(model.parameters(), options.pop("lr", 0.1), momentum=0.9)

    def manual_step(model, batch):
        (loss := step(model, batch)).backward()
        sgd.step()
        sgd.zero_grad()
        return loss.detach()

    own_step = manual_step if options.get("manual_optimization") else step
    runner = isotrain.Runner(
        model, sgd, step=own_step, hooks=[*planted, *hooks], work_dir=folder, **options
    )
    return runner.run(isotrain.DataLoader(Points(fault), 12, shuffle=False))


def ending_of(fault, **options):
    global calls
    calls = itertools.count()
    try:
        return train(None, fault, **options).fingerprint
    except isotrain.Error as error:
        return f"{type(error).__name__}: {error}"


def try_audits():
    faults = ["none", "flip-once", "flip-always", "clock-in-layer"]
    endings = {fault: ending_of(fault, audit_every=1) for fault in faults}
    endings |= {f"sync {own}": ending_of(own, audit_every=1, sync=True) for own in faults[:2]}
    endings |= {own: ending_of(own) for own in ["nan-once", "nan-on-a-rank", "nan-in-data"]}
    endings |= {"unaudited": ending_of("none"), "sync unaudited": ending_of("none", sync=True)}
    coupled = {"sync": True, "late_norm": True, "stateful": True, "broadcast_buffers": False}
    manual = {"manual_optimization": True, "teacher": True}
    for name, options in {
        "coupled": coupled,
        "manual": manual,
        "teacher": {"teacher": True},
    }.items():
        faults = ["none", "flip-always", "skew-always", "skew-once"]
        endings |= {f"{name} {own}": ending_of(own, audit_every=1, **options) for own in faults}
        endings[f"{name} unaudited"] = ending_of("none", **options)
    for fault in ["nan-on-a-rank", "nan-in-data"]:
        endings[f"sync {fault}"] = ending_of(
            fault, sync=True, late_norm=True, broadcast_buffers=False
        )
    endings["kept rank"] = ending_of("none", audit_every=1, keeps_rank=True, **coupled)
    endings |= {
        own: ending_of("none", audit_every=1, **{own: True}) for own in ["rank_noise", "closure"]
    }
    isotrain.master_only(print)(json.dumps(endings))


if __name__ == "__main__":
    if sys.argv[2] == "audits":
        try_audits()
    else:
        if sys.argv[2] == "saves":
            isotrain.DataParallel(nn.Linear(1, 1), 3).save(sys.argv[1] + ".safetensors")
        train(*sys.argv[1:])
        print("the script goes on")
