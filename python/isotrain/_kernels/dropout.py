"""`dropout`. Its draws are not torch's, but follow from one draw of torch's generator."""

from typing import Any

import torch
from torch import Tensor

from .choice import KERNELS, dense_layout, takes, takes_gradient
from .stand_ins import stands_in

FEWEST_VALUES = 1 << 12


def _dropped(input: Tensor, share: float, key: int) -> Tensor:
    output = torch.empty_like(input)
    KERNELS.drop_out(input, share, key, output)
    return output


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, share: float, key: int) -> Tensor:
        ctx.share, ctx.key, ctx.shape = share, key, input.shape
        ctx.layout = dense_layout(input)
        return _dropped(input, share, key)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if takes_gradient(gradient):
            dense = gradient.contiguous(memory_format=ctx.layout)
            return _dropped(dense, ctx.share, ctx.key), None, None
        ones = torch.empty(ctx.shape, dtype=torch.float32, device="cpu", memory_format=ctx.layout)
        return gradient * _dropped(ones.fill_(1), ctx.share, ctx.key), None, None


@stands_in(torch._VF, "dropout")
def dropout(input: Tensor, p: float, train: bool) -> Tensor | None:
    if (
        train is True
        and takes(input)
        and type(p) is float
        and 0 < p < 1
        and input.numel() >= FEWEST_VALUES
        and dense_layout(input) is not None
    ):
        key = int(torch.randint(2**63 - 1, (), device="cpu"))
        output: Tensor = _Dropout.apply(input, p, key)
        return output
    return None
