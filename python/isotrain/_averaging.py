"""The mean gradient over the ranks, for a backward pass that the engine does not run."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ._native import Job


def average_gradients(job: Job, parameters: Iterable[Tensor]) -> None:
    """A parameter that a rank did not use adds zero. One that no rank used gets no gradient."""
    if job.world_size == 1:
        return
    parameters = list(parameters)
    used = torch.tensor([one.grad is not None for one in parameters], dtype=torch.uint8)
    job.all_reduce(used, "max")
    gradients = []
    for parameter, is_used in zip(parameters, used.tolist(), strict=True):
        if is_used:
            own = parameter.grad
            parameter.grad = torch.zeros_like(parameter) if own is None else own.to_dense()
            gradients.append(parameter.grad)
    in_one_piece(gradients, lambda flat: job.all_reduce(flat, "mean"))


def in_one_piece(tensors: list[Tensor], collective: Callable[[Tensor], None]) -> None:
    for kind in dict.fromkeys(one.dtype for one in tensors):
        # `data`, since a graph that is kept for another pass may have saved a buffer.
        alike = [one.data for one in tensors if one.dtype == kind]
        flat = torch.cat([one.reshape(-1) for one in alike])
        collective(flat)
        for one, values in zip(alike, flat.split([one.numel() for one in alike]), strict=True):
            one.copy_(values.view(one.shape))
