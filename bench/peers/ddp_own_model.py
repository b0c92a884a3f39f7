"""ddp_own_model MODEL STEPS [--compile]: trains one of `own_models` with DDP."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn

from peers.own_models import BATCHES, Stopwatch, parts


def main() -> None:
    dist.init_process_group("gloo")
    model, optimizer, step, data, batch_size = parts(sys.argv[1])
    net: nn.Module = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if "--compile" in sys.argv:
        net.compile()
    stopwatch, own = Stopwatch(), batch_size // dist.get_world_size()
    for number in range(int(sys.argv[2])):
        first = number % BATCHES * batch_size + dist.get_rank() * own
        optimizer.zero_grad()
        torch.autograd.backward(step(net, (data[0][first:][:own], data[1][first:][:own])))
        optimizer.step()
        stopwatch.note_step()
    if dist.get_rank() == 0:
        print(json.dumps({"samples_per_s": stopwatch.steps_per_s() * batch_size}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
