"""own_group.py OUT: the run of faults.py, over a group that no launcher's variables lead to."""

import sys
from unittest import mock

import isotrain
import torch.distributed as dist
import torch.multiprocessing
from helpers import Small, points


def train(rank, out):
    dist.init_process_group("gloo", f"file://{out}-store", rank=rank, world_size=2)
    isotrain.init(dist.group.WORLD)
    assert isotrain.get_dist_info() == (rank, 2)
    runner = isotrain.Runner(Small(0.2), isotrain.Adam(0.01), max_epochs=3, shards=3, work_dir=out)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as carried:
        runner.run(isotrain.DataLoader(points(), 12))
    assert carried.call_count >= runner.max_iters


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, start_method="fork")
