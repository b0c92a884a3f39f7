"""python_replicas.py WORK: a ResNet-18 in 8 shards, on random images. It prints its speed.

WORK is `sync` for synchronised batch norm; `plain`; or `idle`, which is `plain` with a world of the
shards that it never uses.
"""

import json
import sys
import time

import isotrain
import torch
from torch import Tensor, nn
from torchvision.models import resnet18

SHARDS, BATCH, SIZE, WARM_UP, STEPS = 8, 64, 64, 2, 8


def step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def main() -> None:
    torch.manual_seed(0)
    model = resnet18(num_classes=10)
    if sys.argv[1] == "sync":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    net = isotrain.DataParallel(model, SHARDS, step=step, cross_shard=sys.argv[1] == "idle")
    sgd = isotrain.SGD(0.01, 0.9)
    batch = torch.randn(BATCH, 3, SIZE, SIZE), torch.randint(10, [BATCH])
    ends = []
    for _ in range(WARM_UP + STEPS):
        net.train_step(batch)
        sgd.step(net)
        ends.append(time.perf_counter())
    if isotrain.get_dist_info()[0] == 0:
        print(json.dumps({"samples_per_s": BATCH * STEPS / (ends[-1] - ends[WARM_UP - 1])}))


if __name__ == "__main__":
    main()
