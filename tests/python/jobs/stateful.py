"""stateful.py CASE OUT: the first step of a run with state, from which a fixture is made."""

import collections
import contextlib
import sys

import isotrain
import numpy as np
import torch
from torch import nn


class SetsMargin(isotrain.Hook):
    def before_train_epoch(self, runner):
        runner.model.margin = 0.5


def with_lazy_hook(model, batch):
    if not getattr(model, "_is_hooked", False):
        model._is_hooked = True
        model.register_forward_hook(lambda _, __, output: output * 3)
    return (model(batch) - model.margin).square().mean()


def with_each_shards_own(model, batch):
    model.hidden = batch.mean(0) + getattr(model, "hidden", 0)
    model.recent.append((model.noise.random(), np.float32(2)))
    model.seen += batch.sum()
    assert all(type(two) is np.float32 for _, two in model.recent)
    # Spelled out, since NumPy 1 would add a float to a float32 in double precision.
    scale = np.sum([np.float32(draw) + two for draw, two in model.recent]) + model.seen
    return with_lazy_hook(model, batch + model.hidden) * scale / 100


def train(step, folder, **more):
    model = nn.Linear(2, 1).double()
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    model.margin, model.noise = 0.0, np.random.default_rng(1)
    model.recent = collections.deque(maxlen=2)
    model.register_buffer("seen", torch.zeros((), dtype=torch.float64), persistent=False)
    options = {"max_epochs": 1, "shards": 2, "hooks": [SetsMargin()], "work_dir": folder} | more
    runner = isotrain.Runner(model, isotrain.SGD(0.01), step=step, **options)
    runner.run(isotrain.DataLoader(torch.arange(24).double().sin().view(12, 2), 4, shuffle=False))
    return model


if __name__ == "__main__":
    with contextlib.suppress(isotrain.Interrupted):
        train(globals()[sys.argv[1]], sys.argv[2], time_limit=1e-9)
