"""misfits.py FOLDER KIND [KILL]: scripts that a new start or a new process could get wrong.

Rank 1 dies once if there is a KILL. The job then waits until a new process has come or gone.
"""

import os
import signal
import sys
import time
from pathlib import Path

import isotrain
import torch
from torch import nn

folder, kind, *kill = sys.argv[1:]
weight, changes = 1.0, 0


def die_once():
    mark = Path(f"{folder}.killed")
    if kill and isotrain.get_dist_info()[0] == 1 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def step(model, batch):
    return {"loss": weight * nn.functional.mse_loss(model(batch[0]), batch[1])}


class Meddling(isotrain.Hook):
    def __init__(self, is_deadly):
        self.is_deadly, self.total = is_deadly, torch.zeros(2)

    def after_train_iter(self, runner):
        global weight
        self.total += 1
        if runner.iter == 2 and kind == "global":
            weight = 2.0
        if runner.iter == 3 and self.is_deadly:
            die_once()
        if kill and kind in ("global", "twice", "sound") and changes == 1:
            time.sleep(0.25)

    def after_ranks_changed(self, runner):
        global changes
        changes += 1


def train(work_dir, is_deadly):
    torch.manual_seed(0)
    model, data = nn.Linear(3, 1), [(torch.randn(3), torch.randn(1)) for _ in range(48)]
    isotrain.Runner(
        model,
        torch.optim.SGD(model.parameters(), 0.001),
        step=step,
        max_iters=300,
        work_dir=work_dir,
        hooks=[Meddling(is_deadly)],
        progress=False,
    ).run(isotrain.DataLoader(data, 12))


if kind == "early":
    die_once()
if kind == "twice":
    train(f"{folder}.first", is_deadly=False)
    weight = 3.0
train(folder, is_deadly=True)
if kind == "lingering":
    print("finished", flush=True)
    time.sleep(600)
