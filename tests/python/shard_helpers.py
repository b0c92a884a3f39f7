"""A tiny model and a training run in which one process runs all shards."""

import isotrain
import torch
from isotrain import DataLoader, Runner
from torch import nn

SHARDS, STEPS = 3, 4
DATA = torch.randn(STEPS * 6, 2, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def linear(**attributes):
    torch.manual_seed(0)
    model = nn.Linear(2, 1).double()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def train(model, step, stops_in=None, **options):
    """With a folder to stop in, `model` makes a new one for each step, which resumes."""
    options = {"step": step, "max_iters": STEPS, "shards": SHARDS, "progress": False} | options
    if stops_in:
        options |= {"work_dir": stops_in, "time_limit": 1e-9}
    for _ in range(STEPS + 1):
        own = model() if stops_in else model
        try:
            Runner(own, isotrain.SGD(0.1), **options).run(DataLoader(DATA, 6, shuffle=False))
        except isotrain.Interrupted:
            continue
        return own
    raise AssertionError("the run makes no progress")


class AfterStep(isotrain.Hook):
    def __init__(self, change, at=1):
        self.change, self.at = change, at

    def after_train_iter(self, runner):
        if runner.iter == self.at:
            self.change(runner.model)
