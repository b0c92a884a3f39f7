"""What a validation's steps have returned as `outputs`: gathered, joined, or cut into samples."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base import packing


class Outputs(NamedTuple):
    """Those of one shard's batch, on the CPU."""

    value: Any
    samples: int


def encode_outputs(value: Any, samples: int) -> bytes:
    try:
        return packing.dumps(Outputs(value, samples))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"a step's outputs must be picklable, to reach rank 0: {error}") from error


def joined(batches: list[Any]) -> Any:
    """Tensors, arrays and lists are put end to end, within any dicts and tuples.

    Anything else, and tensors whose shapes differ, become a list with an item for each batch.
    """
    first = batches[0]
    if all(isinstance(batch, Mapping) for batch in batches):
        names = dict.fromkeys(name for batch in batches for name in batch)
        return {name: joined([own[name] for own in batches if name in own]) for name in names}
    if all(isinstance(batch, Tensor) for batch in batches):
        parts = list(map(torch.atleast_1d, batches))
        return torch.cat(parts) if len({part.shape[1:] for part in parts}) == 1 else parts
    if all(isinstance(batch, np.ndarray) for batch in batches):
        arrays = list(map(np.atleast_1d, batches))
        return np.concatenate(arrays) if len({own.shape[1:] for own in arrays}) == 1 else arrays
    if all(isinstance(batch, list) for batch in batches):
        return [item for batch in batches for item in batch]
    if all(isinstance(batch, tuple) and len(batch) == len(first) for batch in batches):
        columns = [joined(list(column)) for column in zip(*batches, strict=True)]
        return getattr(first, "_make", tuple)(columns)
    return batches


def by_sample(value: Any, samples: int, name: str = "the step's output") -> list[Any]:
    if isinstance(value, Mapping | tuple) and len(value):
        keys = list(value) if isinstance(value, Mapping) else range(len(value))
        rows = zip(
            *(by_sample(value[key], samples, f"{name}[{key!r}]") for key in keys), strict=True
        )
        if isinstance(value, Mapping):
            return [dict(zip(keys, row, strict=True)) for row in rows]
        return list(map(getattr(value, "_make", tuple), rows))
    is_sequence = isinstance(value, list) or getattr(value, "ndim", 0) > 0
    if not is_sequence or len(value) != samples:
        found = f"{len(value)} items" if is_sequence else f"a {type(value).__name__}"
        raise ValueError(
            f"predict needs a row or an item for each of a batch's {samples} samples, and {name} is"
            f" {found}\nhint: give it a step that returns tensors or lists, in any dicts and tuples"
        )
    return list(value)
