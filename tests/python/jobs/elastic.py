"""elastic.py FOLDER KIND STEPS [KILL]...: a job with much state, whose ranks die as they are told.

A KILL is PLACE:STEP:RANK. It strikes once, or with the suffix `:always` each time.
"""

import os
import signal
import sys
import time
from pathlib import Path

import isotrain
import mock_device
import torch
from helpers import DEVICE
from isotrain._distributed.group import BACKENDS
from torch import nn

folder, kind, steps, *kills = sys.argv[1:]
finished_steps, device = 0, "cpu"
if kind == "on a device":
    device = DEVICE if DEVICE == "mock" or torch.cuda.device_count() > 2 else f"{DEVICE}:0"
if device == "mock":
    mock_device.register()
    BACKENDS["mock"] = lambda *place: mock_device.Backend(*place, None)


def pass_by(place):
    for kill in kills:
        where, step, rank, *always = kill.split(":")
        mark = Path(f"{folder}.{kill}")
        here = (where, int(step), int(rank)) == (place, finished_steps, isotrain.get_dist_info()[0])
        if here and (always or not mark.exists()):
            mark.touch()
            if place == "error":
                raise ZeroDivisionError
            os.kill(os.getpid(), signal.SIGKILL)


def sample(generator=None):
    x = torch.randn(5, generator=generator)
    return x, int(x[:3].argmax())


def stream(shard, shards, epoch):
    generator = torch.Generator().manual_seed(epoch * shards + shard)
    for _ in range(33):
        yield sample(generator)


class Counting(torch.utils.data.Dataset):
    """A sample depends on those that the shard has read before it."""

    def __init__(self):
        self.samples, self.reads = [sample() for _ in range(90)], 0

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.reads += 1
        x, label = self.samples[index]
        return x + self.reads / 100, label


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent, self.mean = [], torch.zeros(8)
        self.ballast = torch.zeros(2_000_000 if kind == "heavy" else 1)

    def forward(self, x):
        self.mean = self.mean.to(x.device)
        y = x - self.mean + sum(self.recent)
        if self.training:
            self.recent = [*self.recent[-1:], x.detach().mean()]
            self.mean.lerp_(x.detach().mean(0), 0.5)
            self.ballast += 1
        return y


def step(model, batch):
    pass_by("step" if model.training else "val")
    pass_by("error")
    logits = model(batch[0])
    return {"loss": nn.functional.cross_entropy(logits, batch[1]), "outputs": logits}


def spread(logits):
    pass_by("metric")
    return {"spread": logits.std()}


class Watching(isotrain.Hook):
    """It counts on rank 0 alone."""

    seen = 0

    def before_run(self, runner):
        global finished_steps
        finished_steps = runner.iter
        print("started", os.getpid(), flush=True)

    def before_train_iter(self, runner):
        runner.optimizer.param_groups[0]["momentum"] = 0.8 + torch.rand(()).item() / 10

    def after_train_iter(self, runner):
        global finished_steps
        finished_steps = runner.iter + 1
        time.sleep(float(os.environ.get("STEP_SECONDS", "0")))

    def after_val_epoch(self, runner):
        self.seen += runner.rank == 0
        pass_by("scored")

    def after_ranks_changed(self, runner):
        pass_by("change")
        if "STOP_AT_CHANGE" in os.environ and runner.rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        if device == "mock" and runner.world_size > 1:
            assert runner._net._replica.group.is_connected(model[0].weight.device)
        print("rank", runner.rank, "of", runner.world_size, flush=True)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Deadly(isotrain.Hook):
    def after_train_iter(self, runner):
        pass_by("hook")


class Saving(nn.Identity):
    def get_extra_state(self):
        pass_by("save")

    def set_extra_state(self, state):
        pass


torch.manual_seed(0)
frozen = nn.Embedding(300_000, 1).requires_grad_(False)
layers = [nn.Linear(5, 8), nn.SyncBatchNorm(8), Remembering(), nn.Dropout(0.2), nn.Linear(8, 3)]
if kind == "overlapping":
    layers[1] = nn.Sequential(
        nn.Linear(8, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 8), nn.Tanh()
    )
model = nn.Sequential(*layers, Saving())
model[0].base = frozen
if kind == "own buffers":
    model.append(nn.BatchNorm1d(3))
if kind == "sampled":
    data = Counting()
    sampler = torch.utils.data.RandomSampler(data, generator=torch.Generator().manual_seed(1))
    train = isotrain.DataLoader(data, 12, sampler=sampler, drop_last=True)
else:
    train = isotrain.DataLoader(isotrain.Stream(stream), 12, drop_last=True, num_workers=1)
val = isotrain.DataLoader([sample() for _ in range(30)], 12)
sgd = torch.optim.SGD([own for own in model.parameters() if own.requires_grad], 0.05, 0.9)
isotrain.Runner(
    model,
    sgd,
    step=step,
    shards=4,
    device=device,
    max_iters=int(steps),
    work_dir=folder,
    scheduler=isotrain.TorchScheduler(torch.optim.lr_scheduler.ExponentialLR(sgd, 0.999)),
    hooks=[Watching(), Deadly(), isotrain.Ema(0.5, validate=True)],
    metrics=[spread],
    keep_best="loss",
    checkpoint_every=1000 if "STOP_AT_CHANGE" in os.environ else 4,
    log_every=3,
    progress=False,
    broadcast_buffers=kind not in ("sampled", "own buffers"),
).run([train, val], [("train", 6), ("val", 1)])
