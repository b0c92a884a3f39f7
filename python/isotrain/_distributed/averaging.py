"""The mean gradient over the ranks, for a backward pass that the engine does not run."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .group import Group, all_gather_json


def average_gradients(group: Group, parameters: Iterable[Tensor]) -> None:
    """A parameter that a rank did not use adds zero. One that no rank used gets no gradient."""
    ranks = group.job.world_size
    if ranks == 1:
        return
    parameters = list(parameters)
    by_rank = all_gather_json(group.job, [parameter.grad is not None for parameter in parameters])
    gradients = []
    for parameter, is_used in zip(parameters, map(any, zip(*by_rank, strict=True)), strict=True):
        if is_used:
            own = parameter.grad
            parameter.grad = torch.zeros_like(parameter) if own is None else own.to_dense()
            gradients.append(parameter.grad)
    in_one_piece(gradients, lambda flat: group.sum_shards(ranks, [flat], ranks))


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
