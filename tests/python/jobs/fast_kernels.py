"""fast_kernels.py FOLDER STEPS: a model that calls every kernel, under audits."""

import sys

import isotrain
import torch
from isotrain._kernels import convolution, products
from torch import nn

products.IS_FASTER = convolution.BY_PRODUCTS = True
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(64, 128, 3, padding=1),
    nn.BatchNorm2d(128),
    nn.Hardswish(inplace=True),
    nn.Conv2d(128, 128, 5, padding=2, groups=128),
    nn.GELU(),
    nn.Conv2d(128, 64, 1),
    nn.Dropout(0.1),
).to(memory_format=torch.channels_last)
head = nn.Linear(64, 600)


def step(both, batch):
    logits = both[1](both[0](batch[0]).movedim(1, -1))
    return nn.functional.cross_entropy(logits.flatten(0, -2), batch[1].flatten())


both = nn.ModuleList([model, head])
data = [(torch.randn(64, 12, 12), torch.randint(600, (12, 12))) for _ in range(16)]
isotrain.Runner(
    both,
    torch.optim.Adam(both.parameters()),
    step=step,
    shards=4,
    work_dir=sys.argv[1],
    max_iters=int(sys.argv[2]),
    audit_every=2,
    fast_kernels=True,
).run(isotrain.DataLoader(data, 8))
