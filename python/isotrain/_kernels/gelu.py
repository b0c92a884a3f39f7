"""`gelu`."""

from typing import Any

import torch
from torch import Tensor

from .choice import KERNELS, dense_layout, takes, takes_gradient
from .stand_ins import stands_in

FEWEST_VALUES = 1 << 16


def _run(approximate: str, input: Tensor, gradient: Tensor | None = None) -> Tensor:
    result = torch.empty_like(input)
    KERNELS.gelu(approximate == "tanh", input, gradient, result)
    return result


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, approximate: str) -> Tensor:
        ctx.approximate, ctx.layout = approximate, dense_layout(input)
        ctx.save_for_backward(input)
        return _run(approximate, input)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (input,) = ctx.saved_tensors
        if not takes_gradient(gradient):
            return torch.ops.aten.gelu_backward(gradient, input, approximate=ctx.approximate), None
        # A hook on saved tensors may have given the input back in another layout.
        dense = (own.contiguous(memory_format=ctx.layout) for own in (input, gradient))
        return _run(ctx.approximate, *dense), None


@stands_in(torch.nn.functional, "gelu")
def gelu(*args: Any, approximate: Any = "none", **others: Any) -> Tensor | None:
    if (
        len(args) == 1
        and not others
        and approximate in ("none", "tanh")
        and takes(input := args[0])
        and input.numel() >= FEWEST_VALUES
        and dense_layout(input) is not None
    ):
        output: Tensor = _Gelu.apply(input, approximate)
        return output
    return None
