"""`batch_norm` in training and on channels-last maps, and the activations that follow it in place.

Such an activation keeps nothing for the backward pass. There it hands its gradient straight to the
batch norm, which works the derivative out from its own input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .choice import KERNELS, takes, takes_gradient
from .convolution import by_pixel
from .stand_ins import stands_in

FEWEST_VALUES = 1 << 14
PIXELS = 0, 2, 3
# By the kernel's number for each: the function in place, and its backward pass.
RELU, HARDSWISH = 1, 2
ACTIVATIONS: dict[int, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    RELU: (torch.relu_, lambda gradient, input: gradient.where(input > 0, 0)),
    HARDSWISH: (torch._C._nn.hardswish_, torch.ops.aten.hardswish_backward),
}


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        running: list[Tensor],
        momentum: float,
        eps: float,
    ) -> Tensor:
        output = torch.empty_like(input)
        ctx.found, ctx.eps = KERNELS.batch_norm((input, weight, bias), eps, output), eps
        ctx.activation, ctx.of_activated = 0, None
        ctx.save_for_backward(input, weight, bias)
        ctx.set_materialize_grads(False)
        if running:
            ctx.found.track(momentum, *running)
        return output

    @staticmethod
    def backward(ctx: Any, of_output: Tensor | None) -> tuple[Tensor | None, ...]:
        of_activated, ctx.of_activated = ctx.of_activated, None
        given = [own for own in (of_output, of_activated) if own is not None]
        if not given:
            return (None,) * 6
        input, weight, bias = ctx.saved_tensors
        if len(given) == 1 and takes_gradient(given[0]):
            # A hook on saved tensors may have given it back in another layout.
            maps = by_pixel(input), by_pixel(given[0])
            results = [torch.empty_like(own) for own in (maps[0], weight, bias)]
            activation = ctx.activation if of_output is None else 0
            ctx.found.gradients((*maps, weight, bias), activation, results)
            return *results, None, None, None
        centred, weight = input - input.mean(PIXELS, True), weight.view(-1, 1, 1)
        inverse = (centred.square().mean(PIXELS, True) + ctx.eps).rsqrt()
        normalised = centred * inverse
        if of_activated is not None:
            output = normalised * weight + bias.view(-1, 1, 1)
            given[-1] = ACTIVATIONS[ctx.activation][1](of_activated, output)
        gradient = sum(given[1:], given[0])
        moments = gradient * normalised
        rest = gradient - gradient.mean(PIXELS, True) - normalised * moments.mean(PIXELS, True)
        return rest * inverse * weight, moments.sum(PIXELS), gradient.sum(PIXELS), None, None, None


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, norm: Any) -> Tensor:
        ctx.norm = norm
        ctx.mark_dirty(input)
        return ACTIVATIONS[norm.activation][0](input)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.norm.of_activated = gradient
        return None, None


@stands_in(torch, "batch_norm")
def batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor | None:
    running = [] if running_mean is None and running_var is None else [running_mean, running_var]
    if (
        training is True
        and takes(input, weight, bias, *running)
        and input.is_contiguous(memory_format=torch.channels_last)
        and input.numel() >= max(FEWEST_VALUES, 2 * input.shape[1])
        and all(
            own.shape == input.shape[1:2] and own.is_contiguous()
            for own in (weight, bias, *running)
        )
        and not any(own.requires_grad for own in running)
        and type(momentum) is type(eps) is float
        and eps > 0
    ):
        output: Tensor = _BatchNorm.apply(input, weight, bias, running, momentum, eps)
        return output
    return None


def _fuse(input: Tensor, activation: int) -> Tensor | None:
    """Activates a batch norm's output, unless it has changed, or something awaits its gradient."""
    norm: Any = input.grad_fn if type(input) is Tensor else None
    is_norm = type(norm) is _BatchNorm._backward_cls
    if not is_norm or input._version or not takes(input):
        return None
    if input._backward_hooks or input.retains_grad or not torch.is_grad_enabled():
        return None
    norm.activation = activation
    _Activation.apply(input, norm)
    return input


@stands_in(torch, "relu_")
def relu(input: Tensor) -> Tensor | None:
    return _fuse(input, RELU)


@stands_in(torch._C._nn, "hardswish_")
def hardswish(input: Tensor) -> Tensor | None:
    return _fuse(input, HARDSWISH)
