"""hosts.py CASE OUT: a model of several buckets, whose sum overlaps the backward pass on hosts."""

import os
import signal
import sys
import threading
from unittest import mock

import isotrain
import torch
import torch.distributed as dist
from helpers import points
from isotrain._distributed.job import all_ranks
from isotrain._distributed.link import Link
from torch import nn
from torch.utils.checkpoint import checkpoint

case, out = sys.argv[1:]
if case == "ctrl-c":
    # A collective calls this Python function, in which a signal's handler may run.
    torch.utils.dlpack.from_dlpack = lend = mock.Mock(wraps=torch.utils.dlpack.from_dlpack)
    isotrain.init()
    lend.side_effect = KeyboardInterrupt
    try:
        isotrain.barrier()
    except KeyboardInterrupt:
        os._exit(7)
rank, ranks = isotrain.get_dist_info()
overlaps = set()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(5, 900), nn.BatchNorm1d(900), nn.Linear(900, 3)
        self.twice, self.seldom, self.never = (nn.Linear(900, 900) for _ in range(3))

    def train_step(self, batch):
        info = isotrain.step_info()
        overlaps.update(info.step for thread in threading.enumerate() if "sum" in thread.name)
        if case == "killed" and (rank, info.step) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        if case == "raises" and (rank, info.step, info.shard) == (1, 2, 4):
            raise KeyError("the user's own")
        if case == "own backward" and info.step == 3:
            # It fills the first buckets with gradients that must not count.
            self.last(self.never(self.seldom(torch.ones(900)))).sum().backward()
            self.zero_grad()
            return self.first(batch[0]).square().mean()
        x = self.norm(self.first(batch[0]))
        for _ in range(2):
            # From then on the gradient of `twice` comes in two parts, the second after its sum.
            x = checkpoint(self.twice, x, use_reentrant=True) if info.step >= 3 else self.twice(x)
        x = self.seldom(x) if info.shard == info.step else x
        return nn.functional.cross_entropy(self.last(x), batch[1])


if case == "bare back end":
    # The way of NCCL, with the one back end that runs without a GPU.
    all_ranks()._links[torch.device("cpu")] = Link.open(all_ranks().job, dist.ProcessGroupGloo)
runner = isotrain.Runner(Model(), isotrain.SGD(0.01, 0.9), max_iters=5, shards=5, work_dir=out)
runner.run(isotrain.DataLoader(points(), 16))
if "ISOTRAIN_HOST" in os.environ:
    assert overlaps == {0, 1, 2, 3}, overlaps
