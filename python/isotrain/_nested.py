"""Reductions and conversions of tensors at any depth. None changes its input."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _checks as check
from ._containers import map_leaves
from ._job import job_for


def reduce_tensors(value: Any, op: str = "mean", *, count: float | None = None) -> Any:
    """The mean, sum, min or max over the ranks of each tensor, array and number, all at once.

    Dicts are matched by key, over the ranks that have it. With `count`, this rank's values weigh
    that much in the mean.
    """
    if count is not None:
        count = check.number("count", count)
        check.one_of("with a count, op", op, ["mean"])
    leaves: dict[str, Tensor] = {}

    def collect(leaf: Any, place: str) -> Any:
        if isinstance(leaf, Tensor):
            leaves[place] = leaf.detach()
        elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaves[place] = torch.from_numpy(leaf.copy())
        elif isinstance(leaf, Integral) and not isinstance(leaf, bool):
            leaves[place] = torch.tensor(int(leaf))
        elif isinstance(leaf, Real) and not isinstance(leaf, bool):
            leaves[place] = torch.tensor(float(leaf), dtype=torch.float64)
        return leaf

    def replace(leaf: Any, place: str) -> Any:
        if place not in reduced:
            return leaf
        if isinstance(leaf, np.ndarray):
            return reduced[place].numpy()
        return reduced[place] if isinstance(leaf, Tensor) else reduced[place].item()

    map_leaves(value, collect)
    reduced = job_for("reduce_tensors").reduce(leaves, check.instance("op", op, str), count)
    return map_leaves(value, replace)


def tensors_to_scalars(value: Any) -> Any:
    """Replaces every tensor of one element with a number."""
    return map_leaves(
        value,
        lambda leaf, _: leaf.item() if isinstance(leaf, Tensor) and leaf.numel() == 1 else leaf,
    )


def tensors_to_np(value: Any) -> Any:
    """Replaces every tensor with a copy as a NumPy array. bfloat16 becomes float32."""

    def convert(leaf: Any, _: str) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        kind = torch.float32 if leaf.dtype == torch.bfloat16 else leaf.dtype
        return leaf.detach().to("cpu", kind, copy=True).numpy(force=True)

    return map_leaves(value, convert)


def move_to(value: Any, device: torch.device) -> Any:
    def move(leaf: Any, _: str) -> Any:
        if isinstance(leaf, Tensor):
            # The host must wait for a copy that it is going to read.
            return leaf.to(device, non_blocking=leaf.is_cpu)
        if isinstance(leaf, type):
            return leaf
        if callable(getattr(leaf, "to", None)):
            return leaf.to(device)
        by_name = getattr(leaf, device.type, None)
        return by_name() if callable(by_name) else leaf

    return map_leaves(value, move)


def move_to_cpu(value: Any) -> Any:
    """Moves every tensor, and every object with `.to` or `.cpu`, to the CPU."""
    return move_to(value, torch.device("cpu"))


def move_to_cuda(value: Any, device: int | str | torch.device = "cuda") -> Any:
    """Moves every tensor, and every object with `.to` or `.cuda`, to a GPU, without waiting."""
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
