"""Joining samples into a batch, and cutting a batch into parts, as mmcv does."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from . import _checks as check
from . import _native
from ._containers import holding, is_data_container, take_apart
from ._nested import as_device, move_to


class DataContainer:
    """A field of a sample, and how `collate` joins it with the other samples'.

    With `stack`, tensors are stacked, after their last `pad_dims` dimensions are padded to the
    largest. Otherwise the field becomes a list, which with `cpu_only` never moves to a device.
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
    """PyTorch's default collation, which also knows `DataContainer`s, mmcv's too.

    A container's `data` becomes a list with a chunk for each `samples_per_gpu` samples. By
    default there is one.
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
            [one.data for one in samples[at : at + size]] for at in range(0, len(samples), size)
        ]
        if not first.stack or first.cpu_only:
            return holding(first, chunks)
        return holding(first, [_stack(chunk, first, name) for chunk in chunks])
    if isinstance(first, Mapping):
        if any(not isinstance(one, Mapping) or one.keys() != first.keys() for one in samples):
            raise ValueError(f"{name} has the keys {list(first)} in one sample, and not in another")
        return {
            key: _join([one[key] for one in samples], size, f"{name}[{key!r}]") for key in first
        }
    if isinstance(first, list | tuple):
        if any(not isinstance(one, list | tuple) or len(one) != len(first) for one in samples):
            raise ValueError(f"{name} differs in length between samples: put it in a DataContainer")
        columns = enumerate(zip(*samples, strict=True))
        joined = [_join(list(column), size, f"{name}[{at}]") for at, column in columns]
        return getattr(first, "_make", list)(joined)
    return default_collate(samples)


def _manner(field: Any) -> object:
    if not is_data_container(field):
        return None
    return field.stack, field.cpu_only, field.pad_dims, str(field.padding_value)


def _stack(chunk: list[Any], like: Any, name: str) -> Tensor:
    tensors = [check.instance(f"{name}, to be stacked,", one, Tensor) for one in chunk]
    return _native.stack(name, tensors, like.pad_dims or 0, like.padding_value)


def scatter(
    batch: Any, parts: int | Sequence[int | str | torch.device], dim: int = 0
) -> tuple[Any, ...]:
    """Cuts a batch into so many parts, or into one on each device, and opens its containers.

    Tensors are split along `dim`, and `DataContainer`s by sample or by chunk. Lists, tuples and
    dicts are walked, and anything else is repeated.
    """
    devices = [as_device(one) for one in parts] if isinstance(parts, list | tuple) else None
    count = check.whole("parts", parts if devices is None else len(devices), most=2**20)
    pieces = _native.cut(batch, count, check.whole("dim", dim, 0))
    return tuple(
        opened(piece, devices[at] if devices else None, at, count)
        for at, piece in enumerate(pieces)
    )


def opened(value: Any, device: torch.device | None, part: int = 0, parts: int = 1) -> Any:
    """What a model gets: on its device, and with each container replaced by its chunk."""
    if isinstance(value, Tensor):
        return value if device in (None, value.device) else move_to(value, device)
    if is_data_container(value):
        chunks = value.data if isinstance(value.data, list) else [value.data]
        if len(chunks) not in (1, parts):
            raise ValueError(
                f"a DataContainer has {len(chunks)} chunks for {parts} part(s)\n"
                "hint: give collate no samples_per_gpu, so that it makes one chunk"
            )
        chunk = chunks[part % len(chunks)]
        return chunk if value.cpu_only else opened(chunk, device)
    if inside := take_apart(value):
        return inside.make([opened(item, device, part, parts) for item in inside.items])
    return value if device is None else move_to(value, device)
