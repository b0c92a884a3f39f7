"""`linear` and `addmm`."""

from typing import Any

import torch
from torch import Tensor

from .choice import IS_AMD, KERNELS, empty, takes, takes_gradient
from .stand_ins import stands_in

# On AMD's processors, MKL uses AVX2 at most. ATen's instruction set stands for the processor's,
# since a run records it, and a resume or a wider host is limited to it.
IS_FASTER = IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below these the copy of the weights, or the call from Python, costs more than the kernel saves.
FEWEST_ROWS, LEAST_WORK = 16, 1 << 21


def _factor(matrix: Tensor) -> tuple[Tensor, int, bool]:
    if not matrix.is_contiguous() and (turned := matrix.t()).is_contiguous():
        return turned, turned.shape[1], True
    return matrix.contiguous(), matrix.shape[1], False


def multiply(left: Tensor, right: Tensor) -> Tensor:
    result = empty(left.shape[0], right.shape[1])
    KERNELS.multiply(_factor(left), _factor(right), False, result)
    return result


class _Product(torch.autograd.Function):
    """The input times a matrix, or times its transpose if `is_turned`, plus any bias."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, is_turned: bool
    ) -> Tensor:
        ctx.is_turned, ctx.shape, needs = is_turned, input.shape, ctx.needs_input_grad
        # As torch does, so that a frozen layer keeps no activation.
        ctx.save_for_backward(input if needs[1] else None, weight if needs[0] else None)
        rows, right = input.reshape(-1, input.shape[-1]), weight.t() if is_turned else weight
        output = empty(*input.shape[:-1], right.shape[1])
        if bias is not None:
            output.copy_(bias)
        KERNELS.multiply(_factor(rows), _factor(right), bias is not None, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        times = multiply if takes_gradient(gradient) else torch.mm
        gradient = gradient.reshape(-1, gradient.shape[-1])
        of_input = of_weight = None
        if needs[0]:
            of_input = times(gradient, weight if ctx.is_turned else weight.t()).view(ctx.shape)
        if needs[1]:
            rows = input.reshape(-1, input.shape[-1])
            of_weight = times(gradient.t(), rows) if ctx.is_turned else times(rows.t(), gradient)
        return of_input, of_weight, gradient.sum(0) if needs[2] else None, None


def _takes(input: Tensor, weight: Tensor, bias: Tensor | None, is_turned: bool) -> bool:
    if not (IS_FASTER and (takes(input, weight) if bias is None else takes(input, weight, bias))):
        return False
    if input.dim() < 2 or weight.dim() != 2:
        return False
    inputs, outputs = weight.shape[::-1] if is_turned else weight.shape
    return (
        input.shape[-1] == inputs
        and (bias is None or bias.shape == (outputs,))
        and input.numel() * outputs >= LEAST_WORK
        and input.numel() >= FEWEST_ROWS * inputs
    )


@stands_in(torch.nn.functional, "linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if _takes(input, weight, bias, is_turned=True):
        output: Tensor = _Product.apply(input, weight, bias, True)
        return output
    return None


@stands_in(torch, "addmm")
def addmm(*args: Any, **keywords: Any) -> Tensor | None:
    if len(args) == 3 and not keywords:
        bias, input, weight = args
        if bias is not None and _takes(input, weight, bias, is_turned=False) and input.dim() == 2:
            output: Tensor = _Product.apply(input, weight, bias, False)
            return output
    return None
