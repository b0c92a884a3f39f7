"""Joining samples into a batch, as mmcv does."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._base import checks as check
from .._base.containers import holding, is_data_container
from .._base.errors import count
from .._base.upstream import base_named


class DataContainer:
    """Wraps a field of a sample, to say how `collate` joins it with the other samples'.

    It is for fields whose size varies, as mmcv's is. A step gets the joined field unwrapped.

    Args:
        data: The field's value.
        stack: Whether the samples' tensors are padded and stacked. Otherwise they become a list.
        padding_value: What the padding is filled with.
        cpu_only: The field becomes a list that never moves to a device, even with `stack`.
        pad_dims: How many of the last dimensions are padded to the largest, or `None` for none.

    Examples:
        >>> samples = [
        ...     isotrain.DataContainer(torch.tensor(tokens), stack=True, pad_dims=1)
        ...     for tokens in ([1, 2, 3], [4])
        ... ]
        >>> isotrain.collate(samples).data[0].tolist()
        [[1, 2, 3], [4, 0, 0]]
    """

    def __init__(
        self,
        data: Any,
        stack: bool = False,
        padding_value: float = 0,
        cpu_only: bool = False,
        pad_dims: int | None = 2,
    ) -> None:
        self.data = data
        self.stack = stack
        self.padding_value = padding_value
        self.cpu_only = cpu_only
        self.pad_dims = None if pad_dims is None else check.whole("pad_dims", pad_dims, 0)

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"DataContainer({self.data!r})"


def collate(batch: Sequence[Any], samples_per_gpu: int | None = None) -> Any:
    """Joins samples into a batch as PyTorch does, and also knows `DataContainer`s, mmcv's too.

    It is the `DataLoader`'s default `collate_fn`. mmengine's data samples become a list.

    Args:
        batch: The samples, which must all have the same structure.
        samples_per_gpu: A container's `data` becomes a list with a chunk for each so many
            samples. By default there is one chunk.

    Returns:
        A batch with the structure of a sample. Plain tuples become lists.

    Examples:
        >>> isotrain.collate([{"x": torch.tensor(0.5), "y": 1}, {"x": torch.tensor(2.0), "y": 0}])
        {'x': tensor([0.5000, 2.0000]), 'y': tensor([1, 0])}
    """
    samples = check.items("batch", batch)
    if not samples:
        raise ValueError("batch must have at least one sample")
    size = len(samples) if samples_per_gpu is None else samples_per_gpu
    return _join(samples, check.whole("samples_per_gpu", size), "sample")


def _join(samples: list[Any], size: int, name: str) -> Any:
    first = samples[0]
    if is_data_container(first):
        if len(set(map(_manner, samples))) > 1:
            raise ValueError(f"{name} is not the same kind of DataContainer in all samples")
        chunks = [
            [sample.data for sample in samples[at : at + size]]
            for at in range(0, len(samples), size)
        ]
        if not first.stack or first.cpu_only:
            return holding(first, chunks)
        return holding(first, [_stack(chunk, first, name) for chunk in chunks])
    if isinstance(first, Mapping):
        if any(
            not isinstance(sample, Mapping) or sample.keys() != first.keys() for sample in samples
        ):
            raise ValueError(f"{name} has the keys {list(first)} in one sample, and not in another")
        return {
            key: _join([sample[key] for sample in samples], size, f"{name}[{key!r}]")
            for key in first
        }
    if isinstance(first, list | tuple):
        if any(
            not isinstance(sample, list | tuple) or len(sample) != len(first) for sample in samples
        ):
            raise ValueError(f"{name} differs in length between samples: put it in a DataContainer")
        columns = enumerate(zip(*samples, strict=True))
        joined = [_join(list(column), size, f"{name}[{at}]") for at, column in columns]
        return getattr(first, "_make", list)(joined)
    return samples if base_named(first, "mmengine", "BaseDataElement") else default_collate(samples)


def _manner(field: Any) -> object:
    if not is_data_container(field):
        return None
    return field.stack, field.cpu_only, field.pad_dims, str(field.padding_value)


def _stack(chunk: list[Any], like: Any, name: str) -> Tensor:
    tensors = [check.instance(f"{name}, to be stacked,", sample, Tensor) for sample in chunk]
    first, padded = tensors[0], like.pad_dims or 0
    fixed = first.dim() - padded
    if fixed < 0:
        raise ValueError(
            f"{name}: a tensor of shape {list(first.shape)} has no {padded} dimensions to pad"
        )
    for tensor in tensors:
        has_first_form = tensor.dim() == first.dim() and tensor.shape[:fixed] == first.shape[:fixed]
        if not has_first_form or tensor.dtype != first.dtype:
            raise ValueError(
                f"{name}: {first.dtype} {list(first.shape)} and {tensor.dtype} {list(tensor.shape)}"
                f" cannot be stacked, with {count(padded, 'dimension')} padded"
            )
    if all(tensor.shape == first.shape for tensor in tensors):
        return torch.stack(tensors)
    largest = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
    batch = first.new_zeros(len(tensors), *largest).fill_(like.padding_value)
    for row, tensor in enumerate(tensors):
        batch[row][tuple(slice(side) for side in tensor.shape)] = tensor
    return batch
