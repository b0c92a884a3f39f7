"""Prints the highest peak memory of any rank, in sizes of a model of 268 MB."""

import argparse
import json
import math
import resource

import isotrain
import torch
from torch import Tensor, nn

WEIGHTS, STEPS = 2**26, 4


def step(model: nn.Module, batch: Tensor) -> Tensor:
    loss: Tensor = model(batch).square().mean()
    return loss


def peak_after_training(width: int, args: argparse.Namespace) -> int:
    shards, kind = args.shards, args.optimizer
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(args.layers)))
    optimizer, data = getattr(torch.optim, kind)(model.parameters(), 0.01), torch.randn(16, width)
    if shards:
        runner = isotrain.Runner(
            model,
            optimizer,
            step=step,
            shards=shards,
            max_iters=STEPS,
            progress=False,
            split_optimizer=args.split,
        )
        runner.run(isotrain.DataLoader(list(data), len(data)))
    for _ in range(0 if shards else STEPS):
        torch.autograd.backward(step(model, data))
        optimizer.step()
        optimizer.zero_grad()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=int, help="0 for a plain loop in PyTorch")
    parser.add_argument("optimizer")
    parser.add_argument("--layers", type=int, choices=[16, 64], default=64)
    parser.add_argument("--split", action="store_true")
    args = parser.parse_args()
    # The narrow model's run loads the libraries, which do not count.
    widths = 8, math.isqrt(WEIGHTS // args.layers)
    before, after = (peak_after_training(width, args) for width in widths)
    sizes = torch.tensor((after - before) / (WEIGHTS * 4))
    most = isotrain.reduce_tensors(sizes, "max").item()
    if isotrain.get_dist_info()[0] == 0:
        print(json.dumps({"model_sizes": most}))
