"""Conversions of tensors at any depth. None changes its input."""

from typing import Any

import torch
from torch import Tensor

from . import checks as check
from .containers import map_leaves


def tensors_to_scalars(value: Any) -> Any:
    """Replaces every tensor of one element with a Python number, and leaves the input as it is.

    Args:
        value: A tensor, or dicts, lists and tuples that hold tensors at any depth.

    Examples:
        >>> isotrain.tensors_to_scalars({"loss": torch.tensor(0.5), "rows": torch.ones(2)})
        {'loss': 0.5, 'rows': tensor([1., 1.])}
    """
    return map_leaves(
        value,
        lambda leaf, _: leaf.item() if isinstance(leaf, Tensor) and leaf.numel() == 1 else leaf,
    )


def tensors_to_np(value: Any) -> Any:
    """Replaces every tensor with a copy as a NumPy array, and leaves the input as it is.

    bfloat16 becomes float32.

    Args:
        value: A tensor, or dicts, lists and tuples that hold tensors at any depth.

    Examples:
        >>> isotrain.tensors_to_np({"labels": torch.tensor([1, 2])})
        {'labels': array([1, 2])}
    """

    def convert(leaf: Any, _: str) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        kind = torch.float32 if leaf.dtype == torch.bfloat16 else leaf.dtype
        return leaf.detach().to("cpu", kind, copy=True).numpy(force=True)

    return map_leaves(value, convert)


def move_to(value: Any, device: torch.device) -> Any:
    def move(leaf: Any, _: str) -> Any:
        if isinstance(leaf, Tensor):
            # The host must wait for a copy that it is going to read. MPS would read the source
            # later, when its memory may have been used again.
            return leaf.to(device, non_blocking=leaf.is_cpu and device.type != "mps")
        if isinstance(leaf, type):
            return leaf
        if callable(getattr(leaf, "to", None)):
            return leaf.to(device)
        by_name = getattr(leaf, device.type, None)
        return by_name() if callable(by_name) else leaf

    return map_leaves(value, move)


def move_to_cpu(value: Any) -> Any:
    """Moves every tensor, and every object with `.to` or `.cpu`, to the CPU.

    Args:
        value: A tensor, or dicts, lists and tuples that hold tensors at any depth.

    Returns:
        The same structure, with the moved values.

    Examples:
        >>> isotrain.move_to_cpu({"rows": [torch.ones(2)], "name": "first"})
        {'rows': [tensor([1., 1.])], 'name': 'first'}
    """
    return move_to(value, torch.device("cpu"))


def move_to_cuda(value: Any, device: int | str | torch.device = "cuda") -> Any:
    """Moves every tensor, and every object with `.to` or `.cuda`, to a GPU, without waiting.

    Args:
        value: A tensor, or dicts, lists and tuples that hold tensors at any depth.
        device: The GPU, by its name or number. As in mmcv, -1 is the CPU.

    Returns:
        The same structure, with the moved values.
    """
    return move_to(value, as_device(device))


def as_device(device: object) -> torch.device:
    """A number is a GPU's, or as in mmcv the CPU's if it is -1."""
    if isinstance(device, int):
        return torch.device("cpu") if device == -1 else torch.device("cuda", device)
    if not isinstance(device, str | torch.device):
        raise check.wrong_type("device", "a name or a torch.device", device)
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device: {error}") from None
