"""The mean gradient over a world, for a backward pass that the engine does not run."""

from collections.abc import Callable

import torch
from torch import Tensor

from .group import divide
from .world import World


def average_gradients(
    world: World, parameters: list[Tensor], changed: list[int], counts: bool = True
) -> list[int]:
    """Averages the gradient of each parameter that any member has `changed`, and returns those.

    A member without that gradient adds zero. One that has no samples `counts` for nothing.
    """
    if world.size == 1:
        return changed
    members = world.exchange("the averaging of the gradients", [changed, counts])
    gradients, anywhere = [], sorted({slot for slots, _ in members for slot in slots})
    for slot in anywhere:
        own = parameters[slot].grad if counts else None
        gradient = torch.zeros_like(parameters[slot]) if own is None else own.to_dense()
        parameters[slot].grad = gradient
        gradients.append(gradient)

    def average(values: Tensor) -> None:
        flat = torch.view_as_real(values).view(-1) if values.is_complex() else values
        flat.copy_(world.sum("the averaging of the gradients", flat))
        divide(flat, max(1, sum(counts for _, counts in members)))

    in_one_piece(gradients, average)
    return anywhere


def in_one_piece(tensors: list[Tensor], collective: Callable[[Tensor], None]) -> None:
    """Runs a collective on all tensors of each type together."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        # `data`, since a graph that is kept for another pass may have saved a buffer.
        alike = [tensor.data for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in alike])
        for tensor, values in zip(alike, parts, strict=True):
            tensor.copy_(values.view(tensor.shape))
