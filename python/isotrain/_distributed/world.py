"""Collectives among the members of a world: the ranks, or inside a step the shards."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from math import prod
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .._native import even_cut
from .group import Group, all_gather_json


@dataclass
class Call:
    """One member's side of a collective."""

    name: str
    """The operation, with everything on which the members must agree."""
    header: Any = None
    """A JSON value, which all members get."""
    tensor: Tensor | None = None
    move: Callable[[list[Any], list[Any]], Any] | None = None
    """Moves the data, given all members' headers and the tensors of this rank's members."""
    frame: FrameType | None = field(default_factory=lambda: sys._getframe(2))
    """That of the call, for messages."""


def describe(tensor: Tensor) -> str:
    """Reads like `[2, 3] × float32`."""
    return f"{list(tensor.shape)} × {str(tensor.dtype).removeprefix('torch.')}"


class World:
    """The ranks. A result may be shared with other members, so a caller must not change it."""

    noun = "rank"

    def __init__(self, group: Group, size: int | None = None) -> None:
        self.group, self.size = group, size or group.job.world_size
        self.rank = group.job.rank
        """The member that is running."""
        self.is_replaying = False
        """True while this process alone computes a member again, maybe another process's."""
        self.cached_rank: Exception | None = None
        """The error for a call of `torch.distributed`, if the model has kept its process's rank."""

    def exchange(self, name: str, value: object = None) -> list[Any]:
        """Every member's value, which JSON must be able to hold."""
        values: list[Any] = self._meet(Call(name, value))
        return values

    def sum(self, name: str, tensor: Tensor) -> Tensor:
        """Adds along the tree."""
        if not tensor.is_floating_point():
            return self.fold(name, tensor, torch.add)
        total: Tensor = self._meet(Call(f"{name} of {describe(tensor)}", None, tensor, self._sum))
        return total.view(tensor.shape)

    def fold(self, name: str, tensor: Tensor, op: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Combines the members' tensors from first to last."""
        first, *others = self.gather(f"{name} of {describe(tensor)}", tensor)
        for other in others:
            first = op(first, other)
        return first

    def gather(self, name: str, tensor: Tensor) -> list[Tensor]:
        """Every member's tensor. Their shapes may differ."""
        name = f"{name} ({str(tensor.dtype).removeprefix('torch.')})"
        tensors: list[Tensor] = self._meet(Call(name, tensor.shape, tensor, self._gather))
        return tensors

    def _meet(self, call: Call) -> Any:
        self.group.job.meet(call.name)
        return self._finish([call], all_gather_json(self.group.job, call.header))

    @staticmethod
    def _finish(calls: list[Call], headers: list[Any]) -> Any:
        move = calls[0].move
        with torch.no_grad():
            return move(headers, [call.tensor for call in calls]) if move else headers

    def _sum(self, _: list[None], tensors: list[Tensor]) -> Tensor:
        partials: list[Tensor] = []
        for tensor, merges in zip(tensors, self.group.job.leaf_merges(self.size), strict=True):
            total = tensor.reshape(-1) if merges else tensor.flatten().clone()
            for _merge in range(merges):
                total = partials.pop().add_(total)
            partials.append(total)
        if len(partials[0]):
            self.group.sum_shards(self.size, partials, 1)
        return partials[0]

    def _gather(self, shapes: list[list[int]], tensors: list[Tensor]) -> list[Tensor]:
        ranks, lengths = self.group.job.world_size, list(map(prod, shapes))
        by_rank = [sum(lengths[slice(*even_cut(self.size, ranks, rank))]) for rank in range(ranks)]
        own = torch.cat([tensor.reshape(-1) for tensor in tensors])
        parts = self.group.all_gather(own, by_rank).split(lengths)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def row_ranges(counts: list[int]) -> list[range]:
    """Where each member's rows are, once all are joined."""
    return [range(*ends) for ends in pairwise(chain([0], accumulate(counts)))]
