"""Cutting a batch into parts, and opening its containers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._base import checks as check
from .._base.containers import is_data_container, take_apart
from .._base.errors import Error, count
from .._base.nested import as_device, move_to

DEEPEST = 200


class Cut:
    """Keeps one of so many parts of a batch, and checks that all its fields are equally long."""

    def __init__(self, parts: int, part: int, dim: int) -> None:
        self._parts, self._part, self._dim = parts, part, dim
        self.samples: int | None = None
        """In the whole batch, once it has been cut."""

    def apply(self, value: Any, in_sample: bool = False, depth: int = 0) -> Any:
        if isinstance(value, Tensor):
            return value if in_sample or value.dim() == 0 else self._narrow(value)
        if depth > DEEPEST:
            raise ValueError(f"a batch must not contain itself, or nest more than {DEEPEST} deep")
        inside = take_apart(value)
        if inside is None:
            return value
        items = inside.items
        if inside.per_sample and not in_sample:
            items = items[slice(*self._keep(len(items)))]
        if not inside.on_host:
            items = [self.apply(item, in_sample or inside.per_sample, depth + 1) for item in items]
        return inside.make(items)

    def _narrow(self, tensor: Tensor) -> Tensor:
        if tensor.dim() <= self._dim:
            raise Error(
                f"a tensor of shape {list(tensor.shape)} has no dimension {self._dim} to cut"
            )
        start, end = self._keep(tensor.shape[self._dim])
        return tensor.narrow(self._dim, start, end - start)

    def _keep(self, samples: int) -> tuple[int, int]:
        if self.samples not in (None, samples):
            raise Error(
                f"one part of the batch has {self.samples} samples, and another has {samples}"
            )
        self.samples = samples
        return _native.even_cut(samples, self._parts, self._part)


def scatter(
    batch: Any, parts: int | Sequence[int | str | torch.device], dim: int = 0
) -> tuple[Any, ...]:
    """Cuts a batch into parts, and unwraps its `DataContainer`s.

    Tensors are split along `dim`, and containers by sample or by chunk. Lists, tuples and dicts
    are walked, and anything else is repeated in each part.

    Args:
        batch: The batch, as `collate` gives it.
        parts: The number of parts, or a list with the device that each part is moved to. A
            number in the list is a GPU's, or with -1 the CPU.
        dim: The dimension along which tensors hold their samples.

    Returns:
        The parts, each with the structure of the batch.

    Raises:
        Error: The batch's fields have different numbers of samples.

    Examples:
        >>> isotrain.scatter({"x": torch.arange(4), "scale": 2}, 2)
        ({'x': tensor([0, 1]), 'scale': 2}, {'x': tensor([2, 3]), 'scale': 2})
    """
    devices = [as_device(part) for part in parts] if isinstance(parts, list | tuple) else None
    total = check.whole("parts", parts if devices is None else len(devices), most=2**20)
    pieces = [Cut(total, part, check.whole("dim", dim, 0)).apply(batch) for part in range(total)]
    return tuple(
        opened(piece, devices[at] if devices else None, at, total)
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
                f"a DataContainer has {len(chunks)} chunks for {count(parts, 'part')}\n"
                "hint: give collate no samples_per_gpu, so that it makes one chunk"
            )
        chunk = chunks[part % len(chunks)]
        return chunk if value.cpu_only else opened(chunk, device)
    if inside := take_apart(value):
        return inside.make([opened(item, device, part, parts) for item in inside.items])
    return value if device is None else move_to(value, device)
