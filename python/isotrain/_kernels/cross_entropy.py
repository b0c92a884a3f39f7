"""`cross_entropy` over many classes, without keeping their probabilities."""

from typing import Any

import torch
from torch import Tensor

from .choice import KERNELS, empty, takes, takes_gradient

usual = torch.nn.functional.cross_entropy
FEWEST_CLASSES, FEWEST_VALUES = 512, 1 << 17
# The other keywords, as `nn.CrossEntropyLoss` gives them by default.
DEFAULTS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


class _Losses(torch.autograd.Function):
    """Each row's loss. The `classes` are a column."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor) -> Tensor:
        totals = empty(len(logits), 2)
        KERNELS.softmax_totals(logits, totals)
        ctx.save_for_backward(logits, classes, totals)
        return totals[:, 1].log() + (totals[:, 0] - logits.gather(1, classes)[:, 0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (logits, classes, totals), column = ctx.saved_tensors, gradient[:, None]
        if not takes_gradient(gradient):
            return (logits.softmax(1) * column).scatter_add(1, classes, -column), None
        pairs, result = (
            torch.stack([totals[:, 0], gradient / totals[:, 1]], 1),
            empty(*logits.shape),
        )
        KERNELS.scaled_softmax(logits.contiguous(), pairs, result)
        return result.scatter_add_(1, classes, -column), None


def _is_default(name: str, value: object) -> bool:
    return name in DEFAULTS and not isinstance(value, Tensor) and value == DEFAULTS[name]


def cross_entropy(input: Tensor, target: Tensor, *args: Any, **keywords: Any) -> Tensor:
    if not args and takes(input) and input.dim() == 2 and input.is_contiguous():
        others = dict(keywords)
        ignored, reduction = others.pop("ignore_index", -100), others.pop("reduction", "mean")
        if (
            input.shape[1] >= FEWEST_CLASSES
            and input.numel() >= FEWEST_VALUES
            and type(target) is Tensor
            and (target.dtype, target.shape, target.is_cpu) == (torch.int64, input.shape[:1], True)
            and type(ignored) is int
            and reduction in ("none", "sum", "mean")
            and all(map(_is_default, others, others.values()))
        ):
            counts = target != ignored
            classes = target * counts
            if classes.min() >= 0 and classes.max() < input.shape[1]:
                losses: Tensor = _Losses.apply(input, classes[:, None]).where(counts, 0)
                if reduction == "none":
                    return losses
                return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()
    return usual(input, target, *args, **keywords)
