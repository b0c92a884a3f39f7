"""Reductions over the ranks of tensors at any depth."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._base import checks as check
from .._base.compiler import never_compiled
from .._base.containers import map_leaves
from .._base.errors import Error
from .._base.state import bytes_of
from .job import world_for


def reduce_tensors(value: Any, op: str = "mean", *, count: float | None = None) -> Any:
    """Takes the mean, sum, min or max over the ranks of each tensor, array and number in a value.

    Inside a step, the shards stand for the ranks, and it needs `cross_shard=True`. No gradient
    flows through it.

    Args:
        value: A tensor, array or number, or dicts, lists and tuples of them, which are reduced
            all at once. Dicts are matched by key, over the ranks that have it.
        op: `"mean"`, `"sum"`, `"min"` or `"max"`.
        count: The weight of this rank's values in the mean, such as its number of samples.

    Returns:
        On every rank, the same structure with the reduced values.

    Raises:
        Error: The ranks differ in `op`, or in a value's shape.

    Examples:
        >>> def step(model, batch):
        ...     print(isotrain.reduce_tensors({"total": batch.sum()}, "sum"))
        ...     return model(batch).mean()
        >>> model = torch.nn.Linear(1, 1)
        >>> net = isotrain.DataParallel(model, shards=2, step=step, cross_shard=True)
        >>> outputs = net.train_step(torch.tensor([[1.0], [2.0]]))
        {'total': tensor(3.)}
        {'total': tensor(3.)}
    """
    check.one_of("op", check.instance("op", op, str), ["mean", "sum", "min", "max"])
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
    reduced = never_compiled(_reduce_leaves)(leaves, op, 1.0 if count is None else count)
    return map_leaves(value, replace)


def _reduce_leaves(leaves: dict[str, Tensor], op: str, weight: float) -> dict[str, Tensor]:
    """Reduces each leaf over the ranks that have one of its name."""
    world = world_for("reduce_tensors")
    noun, settings = world.noun, world.exchange("reduce_tensors", [op, weight])
    for rank, (their_op, _) in enumerate(settings):
        if their_op != op:
            raise Error(
                f"{noun} {rank} takes the {their_op} of a value, and {noun} {world.rank} the {op}"
            )
    encoded = torch.frombuffer(bytearray(_native.encode_tensors(leaves)), dtype=torch.uint8)
    parts = world.gather("reduce_tensors", encoded)
    ranks = [_native.decode_tensors(bytes_of(part)) for part in parts]
    reduced = {}
    for place, own in leaves.items():
        holders = [rank for rank, theirs in enumerate(ranks) if place in theirs]
        tensors = [ranks[rank][place] for rank in holders]
        for rank, tensor in zip(holders, tensors, strict=True):
            if tensor.shape != tensors[0].shape:
                raise Error(
                    f"the value {place!r} has shape {list(tensors[0].shape)} on {noun}"
                    f" {holders[0]}, but {list(tensor.shape)} on {noun} {rank}"
                )
        weights = [settings[rank][1] for rank in holders]
        reduced[place] = _combine(tensors, weights, op).to(own.device)
    return reduced


def _combine(tensors: list[Tensor], weights: list[float], op: str) -> Tensor:
    stacked = torch.stack(tensors)
    if op == "sum":
        return stacked.sum(0)
    if op != "mean":
        return stacked.amin(0) if op == "min" else stacked.amax(0)
    total, total_weight = torch.zeros(tensors[0].shape, dtype=torch.float64), 0.0
    for tensor, weight in zip(tensors, weights, strict=True):
        # A rank that counts for nothing may hold NaN, the mean of nothing.
        if weight:
            total, total_weight = total + tensor.double() * weight, total_weight + weight
    mean = total / (total_weight or 1.0)
    return mean.to(stacked.dtype) if stacked.is_floating_point() else mean
