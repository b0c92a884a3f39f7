"""split.py FOLDER [OPTION...]: trains with many optimizers, each in a folder of its own."""

import sys
from pathlib import Path

import isotrain
import torch
from helpers import in_pieces
from isotrain._optim import split
from torch import nn

folder, options = Path(sys.argv[1]), set(sys.argv[2:])
split.OWN_MESSAGE_BYTES = 500


class Mixed(nn.Module):
    """Two layers get their first gradient late, and it has several types and layouts."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.late, self.frozen = nn.Linear(24, 24), nn.Linear(24, 24).requires_grad_(False)
        self.conv = nn.Conv2d(6, 6, 3, padding=1).to(memory_format=torch.channels_last)
        self.half_width = nn.Linear(24, 24).bfloat16()
        self.scale, self.head = nn.Parameter(torch.tensor(1.5)), nn.Linear(24, 24)
        self.late_half = nn.Linear(24, 24).bfloat16()
        self.head.weight = self.late.weight if "tied" in options else self.head.weight

    def train_step(self, x):
        x = self.late(x) if isotrain.step_info().step % 3 == 2 else self.frozen(x)
        x = self.conv(x.view(-1, 6, 2, 2)).flatten(1)
        x = self.half_width(x.bfloat16()).float() * self.scale
        x = self.head(x)
        x = self.late_half(x.bfloat16()).float() if isotrain.step_info().step > 3 else x
        return x.square().mean()


def in_groups(model):
    matrices, rest = (
        [own for own in model.parameters() if (own.dim() > 1) == is_matrix]
        for is_matrix in (True, False)
    )
    return [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "lr": 0.02}]


OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(in_groups(model), 0.01, amsgrad=True),
    "sgd": lambda model: torch.optim.SGD(
        model.parameters(), 0.01, 0.9, nesterov=True, foreach=True
    ),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters()),
    "own adamw": lambda _: isotrain.AdamW(0.01, groups={"conv.": {"lr_mult": 0.5}}),
    "own sgd": lambda _: isotrain.SGD(0.01, 0.9, nesterov=True),
}
data = list(torch.randn(40, 24, generator=torch.Generator().manual_seed(1)))
usual = {"max_iters": 7, "progress": False, "split_optimizer": "split" in options}


def pull_towards_the_mean(optimizer, *_):
    """A step hook that needs every gradient and every weight, before the update and after it."""
    trained = [
        own for group in optimizer.param_groups for own in group["params"] if own.grad is not None
    ]
    values = [tensor for own in trained for tensor in (own.grad, own.data)]
    mean = sum(own.float().mean() for own in values)
    for own in values:
        own.add_(mean.item() / 100)


def under_the_runner(name, **further):
    model = Mixed()
    optimizer = OPTIMIZERS[name](model)
    if name == "sgd":
        further["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        optimizer.register_step_pre_hook(pull_towards_the_mean)
        optimizer.register_step_post_hook(pull_towards_the_mean)
        model.optimizer = optimizer
    runner = isotrain.Runner(
        model, optimizer, shards=4, clip_norm=1, work_dir=folder / name, **usual, **further
    )
    runner.run(isotrain.DataLoader(data, 8))


def in_a_loop(**further):
    net = isotrain.DataParallel(Mixed(), 4)
    adam = torch.optim.Adam(net.parameters())
    loader, state = isotrain.DataLoader(data, 8), {"adam": adam}
    with isotrain.Run(
        net, loader, work_dir=folder / "loop", state=state, **usual, **further
    ) as run:
        for batch in run.batches():
            net.train_step(batch)
            if run.iter % 2:
                adam.step()


class OnOneRank(isotrain.Hook):
    def before_train_iter(self, runner):
        if runner.iter == 3 and runner.rank == 1 and "rate" in options:
            runner.optimizer.param_groups[1]["lr"] = 0.5
        elif runner.iter == 3 and runner.rank == 1 and "state" in options:
            runner.optimizer.state = {runner.model.scale: {"step": torch.tensor(9.0)}}
        elif runner.iter == 3 and runner.rank == 1:
            runner.model.conv.bias.data += 1


if "one-rank" in options:
    under_the_runner("adamw", hooks=[OnOneRank()])
for train in [
    *(lambda name=name, **more: under_the_runner(name, **more) for name in OPTIMIZERS),
    in_a_loop,
]:
    in_pieces(train) if "in-pieces" in options else train()
