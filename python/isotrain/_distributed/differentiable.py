"""The sum and the gather over the ranks, with derivatives of any order."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._base.errors import Error
from .group import Group, all_gather_json

PASSES = ["", "the backward pass of ", "a further backward pass of "]


class _SumOverRanks(torch.autograd.Function):
    """The sum is its own transpose, so each backward pass is the same collective again."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, name: str, order: int) -> Tensor:
        ctx.next_call = group, name, order + 1
        group.job.meet(f"{PASSES[min(order, 2)]}the layer `{name}`")
        total = tensor.clone(memory_format=torch.contiguous_format)
        group.sum_ranks(total.view(-1))
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return _SumOverRanks.apply(gradients[0], *ctx.next_call), None, None, None


def sum_over_ranks(group: Group, name: str, tensor: Tensor) -> Tensor:
    """If the ranks make other calls, the job ends with an error that gives the `name`."""
    total: Tensor = _SumOverRanks.apply(tensor, group, name, 0)
    return total


def gather_rows(group: Group, name: str, tensor: Tensor) -> tuple[Tensor, list[range]]:
    """All ranks' rows, and where each rank's are."""
    group.job.meet(f"the layer `{name}`")
    shapes = all_gather_json(group.job, list(tensor.shape))
    for rank, shape in enumerate(shapes):
        if not shape or shape[1:] != shapes[0][1:]:
            raise Error(
                f"`{name}` cannot join the rows of {shapes[0]} on rank 0 and {shape} on rank {rank}"
            )
    ends = list(accumulate(shape[0] for shape in shapes))
    rows = list(map(range, [0, *ends], ends))
    # Adding zeros is exact, and the sum's backward pass is the one that a gather needs.
    own = rows[group.job.rank]
    before = tensor.new_zeros(own.start, *tensor.shape[1:])
    after = tensor.new_zeros(ends[-1] - own.stop, *tensor.shape[1:])
    return sum_over_ranks(group, name, torch.cat([before, tensor, after])), rows
