"""The sum and the gather over a world, with derivatives of any order."""

from typing import Any

import torch
from torch import Tensor

from .._base.errors import Error
from .world import World, row_ranges

PASSES = ["", "the backward pass of ", "a further backward pass of "]


class _Sum(torch.autograd.Function):
    """The sum is its own transpose, so each backward pass is the same collective again."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World, name: str, order: int) -> Tensor:
        ctx.next_call = world, name, order + 1
        return world.sum(f"{PASSES[min(order, 2)]}the layer `{name}`", tensor).clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return _Sum.apply(gradients[0], *ctx.next_call), None, None, None


def differentiable_sum(world: World, name: str, tensor: Tensor) -> Tensor:
    """If the members make other calls, the job ends with an error that gives the `name`."""
    total: Tensor = _Sum.apply(tensor, world, name, 0)
    return total


def gather_rows(world: World, name: str, tensor: Tensor) -> tuple[Tensor, list[range]]:
    """All members' rows, and where each one's are."""
    shapes = [list(shape) for shape in world.exchange(f"the layer `{name}`", tensor.shape)]
    for member, shape in enumerate(shapes):
        if not shape or shape[1:] != shapes[0][1:]:
            raise Error(
                f"`{name}` cannot join the rows of {shapes[0]} on {world.noun} 0"
                f" and {shape} on {world.noun} {member}"
            )
    rows = row_ranges([shape[0] for shape in shapes])
    # Adding zeros is exact, and the sum's backward pass is the one that a gather needs.
    own = rows[world.rank]
    before = tensor.new_zeros(own.start, *tensor.shape[1:])
    after = tensor.new_zeros(rows[-1].stop - own.stop, *tensor.shape[1:])
    return differentiable_sum(world, name, torch.cat([before, tensor, after])), rows
