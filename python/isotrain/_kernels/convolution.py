"""`conv2d`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .choice import IS_AMD, KERNELS, takes, takes_gradient
from .stand_ins import stands_in

# Whether a plain matrix product is faster than oneDNN's convolution.
BY_PRODUCTS = IS_AMD
# With fewer multiplications, the call from Python or a copied value costs more than is saved.
LEAST_WORK, LEAST_WORK_A_COPY = 1 << 16, 128
INPUT, FILTERS, OUTPUT = range(3)
Pair = tuple[int, int]


class _Plan(NamedTuple):
    kernel: _native.Convolution
    shapes: tuple[Sequence[int], ...]
    """Of the input, the filters and the output."""
    layout: torch.memory_format
    """The output's."""
    stride: Pair
    padding: Pair
    groups: int

    def run(self, wanted: int, first: Tensor, second: Tensor) -> Tensor:
        result = torch.empty(
            self.shapes[wanted], dtype=first.dtype, device="cpu", memory_format=torch.channels_last
        )
        self.kernel.run(wanted, first, second, result)
        return result


def by_pixel(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def counts_as_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """As torch tells it, also where dimensions of length 1 leave the layout open."""
    least = 0
    for dim in 1, 3, 2, 0:
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return strides[1] > 0


def pair(value: object) -> Pair | None:
    values = value if isinstance(value, tuple | list) else (value,)
    is_valid = len(values) in (1, 2) and all(type(own) is int and own >= 0 for own in values)
    return (values[0], values[-1]) if is_valid else None


@functools.lru_cache(4096)
def _plan(
    shapes: tuple[torch.Size, torch.Size],
    strides: tuple[Sequence[int], Sequence[int]],
    stride: Pair,
    padding: Pair,
    groups: int,
    by_products: bool,
) -> _Plan | None:
    (images, inputs, *lengths), (outputs, reads, *taps) = shapes
    axes = list(zip(lengths, taps, stride, padding, strict=True))
    kernel = KERNELS.convolution(images, axes, (inputs, outputs, groups), by_products)
    if not kernel or reads * groups != inputs:
        return None
    down, across = ((length + 2 * pad - size) // step + 1 for length, size, step, pad in axes)
    work = images * down * across * shapes[FILTERS].numel()
    is_last = any(map(counts_as_channels_last, shapes, strides))
    # Maps that are not channels-last must be copied to that layout, and back.
    copied = (
        0
        if is_last or lengths == [1, 1]
        else shapes[INPUT].numel() + images * outputs * down * across
    )
    if work < max(LEAST_WORK, copied * LEAST_WORK_A_COPY):
        return None
    layout = torch.channels_last if is_last else torch.contiguous_format
    return _Plan(
        kernel, (*shapes, (images, outputs, down, across)), layout, stride, padding, groups
    )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan
    ) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(input, weight)
        output = plan.run(OUTPUT, by_pixel(input), by_pixel(weight))
        if bias is not None:
            output += bias.view(-1, 1, 1)
        return output.contiguous(memory_format=plan.layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plan, (input, weight), needs = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad
        if not takes_gradient(gradient):
            how = plan.stride, plan.padding, (1, 1), False, (0, 0), plan.groups
            backward = torch.ops.aten.convolution_backward
            return *backward(gradient, input, weight, [len(weight)], *how, needs[:3]), None
        gradient, of_input = by_pixel(gradient), None
        if needs[INPUT]:
            of_input = plan.run(INPUT, by_pixel(weight), gradient)
            of_input = of_input.contiguous(memory_format=plan.layout)
        of_weight = plan.run(FILTERS, by_pixel(input), gradient) if needs[FILTERS] else None
        return of_input, of_weight, gradient.sum((0, 2, 3)) if needs[2] else None, None


@stands_in(torch.nn.functional, "conv2d")
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if (
        (takes(input, weight) if bias is None else takes(input, weight, bias))
        and input.dim() == weight.dim() == 4
        and (bias is None or bias.shape == weight.shape[:1])
        and pair(dilation) == (1, 1)
        and type(groups) is int
        and groups > 0
        and (steps := pair(stride))
        and (margins := pair(padding))
    ):
        shapes, strides = (input.shape, weight.shape), (input.stride(), weight.stride())
        if plan := _plan(shapes, strides, steps, margins, groups, BY_PRODUCTS):
            output: Tensor = _Convolution.apply(input, weight, bias, plan)
            return output
    return None
