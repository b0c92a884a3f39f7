"""One process on the whole batch, for `crates/isotrain/tests/library/cross_shard.rs`.

cross_shard.py OUT ROWS...: for each ROWS, such as 3,0,2, writes OUT/ROWS.safetensors.
"""

import itertools
import sys

import torch
from safetensors.torch import save_file


def plain_stddev(x, group_size=2, slices=2):
    size = min(len(x), group_size)
    groups = x.reshape(size, len(x) // size, slices, -1)
    added = (groups.var(0, unbiased=False) + 1e-8).sqrt().mean(2).repeat(size, 1)
    return torch.cat([x, added[:, :, None, None].expand(-1, -1, *x.shape[2:])], 1)


def stddev(x, spans):
    for first, end in spans:
        length = min(len(x), max(4, end - first))
        start = min(first, len(x) - length)
        yield plain_stddev(x[start : start + length])[first - start : end - start]


torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
for rows in sys.argv[2:]:
    ends = list(itertools.accumulate(map(int, rows.split(","))))
    spans = list(itertools.pairwise([0, *ends]))
    x = (torch.randn(ends[-1], 4, 2, 3) + 3).requires_grad_()
    norm = torch.nn.BatchNorm2d(4)
    normed = norm(x)
    saved = {"x": x, "running_mean": norm.running_mean, "running_var": norm.running_var}
    for layer, outputs in {
        "gather": [x for _ in spans],
        "stddev": list(stddev(x, spans)),
        "norm": [normed[first:end] for first, end in spans],
    }.items():
        # Each rank has its own loss, since a symmetric one would hide a local backward pass.
        loss = sum((rank + 1) * (y * (rank + 2)).sin().sum() for rank, y in enumerate(outputs))
        if layer == "norm":
            saved["weight_grad"] = torch.autograd.grad(loss, norm.weight, retain_graph=True)[0]
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        penalties = [(rank + 1) * grad[a:b].square().sum() for rank, (a, b) in enumerate(spans)]
        (second,) = torch.autograd.grad(sum(penalties), x)
        saved |= {f"{layer}.grad": grad, f"{layer}.second": second}
        saved |= {f"{layer}.output.{rank}": y for rank, y in enumerate(outputs)}
    saved["evaluated"] = norm.eval()(x)
    plain = {name: tensor.detach().contiguous().clone() for name, tensor in saved.items()}
    save_file(plain, f"{sys.argv[1]}/{rows}.safetensors")
