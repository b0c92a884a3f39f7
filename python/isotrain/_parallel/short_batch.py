"""Lets batch norm take a shard that an epoch's short last batch has left with one sample."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from .._base.context import Now
from .._base.errors import logger
from .._base.patching import patched
from .._data.batches import ShardBatch
from .._distributed.batch_norm import is_synchronising


def sparing_single_samples(batches: list[ShardBatch]) -> AbstractContextManager[None]:
    """torch refuses one value for each channel. The layer then uses its running statistics."""
    single = {batch.shard for batch in batches if batch.is_short and len(batch.indices) == 1}
    if not single:
        return nullcontext()
    usual = nn.functional.batch_norm

    def batch_norm(
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        *args: Any,
        **keywords: Any,
    ) -> Tensor:
        is_single = Now.step and Now.step.shard in single and input.numel() == input.shape[1]
        if training and is_single and running_mean is not None and not is_synchronising():
            _mention()
            training = False
        return usual(input, running_mean, running_var, weight, bias, training, *args, **keywords)

    return patched(nn.functional, {"batch_norm": batch_norm})


@functools.cache
def _mention() -> None:
    logger.warning(
        "an epoch's last batch leaves a shard one sample, for which batch norm uses its running"
        " statistics\nhint: give the loader drop_last=True, or use fewer shards"
    )
