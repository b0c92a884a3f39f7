"""Metrics of a validation's outputs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import checks as check

Metric = Callable[[dict[str, Any]], Mapping[str, Any]]
OnBatches = Callable[[list[dict[str, Tensor]]], list[tuple[str, float]]]


def joined_metrics(metrics: Iterable[Metric]) -> list[OnBatches]:
    given = check.items("metrics", metrics)
    return [_on_joined_outputs(check.function("each of metrics", metric)) for metric in given]


def _on_joined_outputs(metric: Metric) -> OnBatches:
    """An output whose shape differs between batches stays a list of them."""

    def compute(batches: list[dict[str, Tensor]]) -> list[tuple[str, float]]:
        joined: dict[str, Any] = {}
        for name in dict.fromkeys(name for batch in batches for name in batch):
            parts = [torch.atleast_1d(batch[name]) for batch in batches if name in batch]
            joined[name] = (
                torch.cat(parts) if len({part.shape[1:] for part in parts}) == 1 else parts
            )
        if not joined:
            raise ValueError("metrics need val_step to return `outputs`, a dict of tensors")
        values = metric(joined)
        if not isinstance(values, Mapping):
            raise check.wrong_type("what a metric returns", "a dict of numbers", values)
        return [(str(name), float(value)) for name, value in values.items()]

    return compute
