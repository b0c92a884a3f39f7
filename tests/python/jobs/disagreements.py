"""disagreements.py FAULT OUT: 4 shards on 2 ranks, of which some go their own way."""

import sys

import isotrain
import torch
import torch.distributed as dist
from torch import nn

fault = sys.argv[1]
dist.init_process_group("gloo")
model, pair = nn.Linear(2, 1), dist.new_group([0, 1])
model.offset = 2 * dist.get_rank() if fault == "cached rank" else 0


def step(model, batch):
    if fault == "other call" and dist.get_rank() == 3:
        dist.barrier()
    elif fault != "no call" or dist.get_rank() < 2:
        dist.all_reduce(torch.ones(1), group=pair if fault == "subgroup" else None)
    return model(batch + model.offset).mean()


class OnRank0(isotrain.Hook):
    def after_train_iter(self, runner):
        if runner.rank == 0 and fault == "hook":
            dist.all_reduce(torch.ones(3))
        if runner.rank == 0 and fault == "drift":
            model.bias.data += 1


runner = isotrain.Runner(
    model,
    isotrain.SGD(0.1),
    step=step,
    shards=4,
    max_iters=1,
    hooks=[OnRank0()],
    work_dir=sys.argv[2],
)
runner.run(isotrain.DataLoader(torch.ones(4, 2), 4))
