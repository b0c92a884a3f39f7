"""`cross_entropy` over many classes."""

from typing import Any

import torch
from torch import Tensor

from .choice import KERNELS, empty, takes
from .stand_ins import stands_in

FEWEST_CLASSES, FEWEST_VALUES = 512, 1 << 17
NONE, MEAN, SUM = range(3)


class _Losses(torch.autograd.Function):
    """Each row's loss, and the probabilities, through which its gradient can be differentiated."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        totals, probabilities = empty(len(logits), 2), torch.empty_like(logits)
        KERNELS.softmax(logits, totals, probabilities)
        ctx.save_for_backward(probabilities, column)
        ctx.set_materialize_grads(False)
        return totals[:, 1].log() + (totals[:, 0] - logits.gather(1, column)[:, 0]), probabilities

    @staticmethod
    def backward(ctx: Any, of_losses: Any, of_probabilities: Any) -> tuple[Tensor | None, None]:
        (probabilities, column), gradient = ctx.saved_tensors, None
        if of_losses is not None:
            scales = of_losses[:, None]
            gradient = (probabilities * scales).scatter_add_(1, column, -scales)
        if of_probabilities is not None:
            mean = (of_probabilities * probabilities).sum(1, keepdim=True)
            further = probabilities * (of_probabilities - mean)
            gradient = further if gradient is None else gradient + further
        return gradient, None


@stands_in(torch._C._nn, "cross_entropy_loss")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Tensor | None:
    if not (
        takes(input)
        and input.dim() == 2
        and input.is_contiguous()
        and input.shape[1] >= FEWEST_CLASSES
        and input.numel() >= FEWEST_VALUES
        and type(target) is Tensor
        and (target.dtype, target.shape, target.is_cpu) == (torch.int64, input.shape[:1], True)
        and type(ignore_index) is int
        and weight is None
        and not label_smoothing
    ):
        return None
    counts = target != ignore_index
    classes = target * counts
    if classes.min() < 0 or classes.max() >= input.shape[1]:
        return None
    losses: Tensor = _Losses.apply(input, classes[:, None])[0].where(counts, 0)
    if reduction == NONE:
        return losses
    return losses.sum() / counts.sum() if reduction == MEAN else losses.sum()
