"""model_sizes.py SHARDS OPTIMIZER [--split]: a rank's peak memory, in sizes of a model of 268 MB.

It is the most of any rank. With 0 shards it is that of a plain loop in PyTorch.
"""

import json
import resource
import sys

import isotrain
import torch
from torch import Tensor, nn

LAYERS, STEPS = 16, 4


def step(model: nn.Module, batch: Tensor) -> Tensor:
    loss: Tensor = model(batch).square().mean()
    return loss


def peak_after_training(width: int, shards: int, kind: str) -> int:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS)))
    optimizer, data = getattr(torch.optim, kind)(model.parameters(), 0.01), torch.randn(16, width)
    if shards:
        runner = isotrain.Runner(
            model,
            optimizer,
            step=step,
            shards=shards,
            max_iters=STEPS,
            progress=False,
            split_optimizer="--split" in sys.argv,
        )
        runner.run(isotrain.DataLoader(list(data), len(data)))
    for _ in range(0 if shards else STEPS):
        torch.autograd.backward(step(model, data))
        optimizer.step()
        optimizer.zero_grad()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    # The narrow model's run loads the libraries, which do not count.
    before, after = (peak_after_training(own, int(sys.argv[1]), sys.argv[2]) for own in (8, 2048))
    sizes = torch.tensor((after - before) / (LAYERS * 2048 * 2048 * 4))
    most = isotrain.reduce_tensors(sizes, "max").item()
    if isotrain.get_dist_info()[0] == 0:
        print(json.dumps({"model_sizes": most}))
