"""Adds the shards' gradients along the fixed tree, and measures and clips the sum."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._data.hashing import PendingDigest
from .._device.device import Device
from .._native import CPU_PIECE, Job, digest_share
from .flat import Flat, Layout, Span, copy_all

# torch's own attribute, which `Arrivals` does not watch.
GRAD: Any = Tensor.grad
# On a device, only the libraries' 32-bit lengths limit a piece.
LARGEST_PIECE = 1 << 30

# Finishes the tree with the other ranks. It takes this rank's partial sums, and a divisor.
SumOverRanks = Callable[[list[Tensor], float], None]


@dataclass
class Gradient:
    """A sum of gradients over some shards."""

    values: Flat
    used: list[bool]
    """For each parameter, whether any of those shards used it. If not, its values mean nothing."""

    def spans(self) -> list[Tensor]:
        """The used values, as few flat tensors."""
        return list(map(self.values.span, self.values.layout.spans(tuple(self.used))))

    def norm(self) -> Tensor | float:
        """The L2 norm. On a device it is a tensor there, which needs no wait."""
        device = self.values.layout.device
        is_cpu = device.type == "cpu"
        total: Tensor | float = (
            0.0 if is_cpu else torch.zeros((), dtype=torch.float32, device=device)
        )
        for span in self.spans():
            for piece in span.split_with_sizes(_pieces(len(span), is_cpu)):
                wide = piece if piece.element_size() > 2 else piece.float()
                squares = wide.dot(wide)
                total = total + (squares.item() if is_cpu else squares)
        return total.sqrt() if isinstance(total, Tensor) else math.sqrt(total)

    def digest(self, device: Device, job: Job) -> Callable[[], int]:
        """Gives a way to read this rank's share of the digest. It does not wait for a device."""
        layout = self.values.layout
        if device.is_cpu:
            buckets, parts = self.values.allocated(), layout.byte_ranges(tuple(self.used))
            share = digest_share(job, buckets, parts)
            return lambda: share
        # The sign of the padding's zeros depends on the ranks.
        spans = (span + 0 for span in (self.spans() if job.rank == 0 else []))
        return PendingDigest(device, enumerate(spans)).read

    def clip_norm(self, max_norm: float) -> Tensor | float:
        """Scales it down to a norm of at most `max_norm`. Returns the norm that it had."""
        norm = self.norm()
        # PyTorch's formula.
        if isinstance(norm, Tensor):
            scale = (torch.full_like(norm, max_norm) / (norm + 1e-6)).clamp(max=1.0)
        elif (factor := max_norm / (norm + 1e-6)) < 1:
            scale = torch.tensor(factor, dtype=torch.float64, device="cpu")
        else:
            return norm
        for span in self.spans():
            span.mul_(scale)
        return norm

    def clip_value(self, limit: float) -> None:
        for span in self.spans():
            span.clamp_(-limit, limit)

    def zero_where(self, hold: Tensor) -> None:
        """Has the device replace it with zeros, if it finds `hold` true."""
        for span in self.spans():
            span.masked_fill_(hold, 0)


def _pieces(length: int, is_cpu: bool) -> list[int]:
    size = CPU_PIECE if is_cpu else LARGEST_PIECE
    whole, rest = divmod(length, size)
    return [size] * whole + [rest] * (rest > 0)


class GradientTree:
    """The sums of the subtrees that this rank's shards have filled so far."""

    def __init__(self, layout: Layout, spare: list[Flat]) -> None:
        """It takes memory from `spare`, and puts back what it no longer needs."""
        self._layout, self._spare = layout, spare
        self._sums: list[Gradient] = []
        # How many of the last sums the current shard completes, so that each joins the one before.
        self._folds = 0
        self.sparse_rows: dict[int, list[Tensor]] = {}
        self.weight = 1.0
        """What the current shard's gradient is multiplied by."""

    def begin_shard(self, pushes: bool, folds: int) -> None:
        """Takes the core's placement for a shard. Every slot must then be added once."""
        self._release(len(self._sums) - self._folds)
        if pushes:
            values = self._spare.pop() if self._spare else Flat(self._layout)
            self._sums.append(Gradient(values, [False] * len(self._layout.tensors)))
        self._folds = folds

    def _release(self, kept: int) -> None:
        self._spare.extend(total.values for total in self._sums[kept:])
        del self._sums[kept:]

    @torch.no_grad()
    def add(self, slots: Iterable[int]) -> None:
        """Takes the current shard's gradients of these parameters, as autograd left them."""
        slots, parameters = list(slots), self._layout.tensors
        carried = {
            slot: self._dense(slot, grad) if grad.is_sparse else grad
            for slot in slots
            if self.weight and (grad := GRAD.__get__(parameters[slot])) is not None
        }
        if carried and self.weight != 1:
            # On its own, since a fused multiply-add would round differently from another rank.
            weighted = torch._foreach_mul(list(carried.values()), self.weight)
            carried = dict(zip(carried, weighted, strict=True))
        for depth in range(self._folds + 1):
            total = self._sums[-1 - depth]
            first = [slot for slot in carried if not total.used[slot]]
            further = [slot for slot in carried if total.used[slot]]
            copy_all(total.values.slots(first), [carried[slot] for slot in first])
            if further:
                torch._foreach_add_(total.values.slots(further), [carried[s] for s in further])
            for slot in first:
                total.used[slot] = True
            if depth < self._folds:
                carried = {slot: total.values.slot(slot) for slot in slots if total.used[slot]}

    def places(self, slots: list[int]) -> list[Tensor]:
        """Where the gradients of a shard that begins a sum of its own will lie."""
        return self._sums[-1].values.slots(slots)

    def add_in_place(self, slots: list[int]) -> None:
        """Like `add`, for gradients that have been copied to their `places`."""
        for place in self.places(slots) if self.weight != 1 else []:
            # The operator of `add`: on the CPU, its in-place form rounds the weight to 16 bits.
            place.copy_(torch._foreach_mul([place], self.weight)[0])
        for slot in slots:
            self._sums[-1].used[slot] = True

    def _dense(self, slot: int, sparse: Tensor) -> Tensor:
        self.sparse_rows.setdefault(slot, []).append(sparse._indices()[0])
        # The product lays the values out anew: `to_dense` reads expanded ones as 0.
        return (sparse * 1).to_dense()

    def used(self) -> list[bool]:
        """For each parameter, whether one of this rank's shards used it."""
        return list(map(any, zip(*(total.used for total in self._sums), strict=True)))

    def partials(self, span: Span, slots: Iterable[int]) -> list[Tensor]:
        """This rank's partial sums of a span, once its last shard has added the span's `slots`."""
        sums, slots = self._sums[: len(self._sums) - self._folds], list(slots)
        for total in sums:
            for slot in slots:
                if not total.used[slot]:
                    # Only a negative zero leaves every number as it is: -0.0 + 0.0 is 0.0.
                    total.values.span(self._layout.slots[slot][0]).fill_(-0.0)
        return [total.values.span(span) for total in sums]

    def sum_over_ranks(self, used: list[bool], finish: SumOverRanks, divisor: float) -> None:
        """Finishes the tree for the parameters that any rank has `used`."""
        places = self._layout.slots
        lacks_some = any(total.used != used for total in self._sums)
        for span in self._layout.spans(tuple(used)):
            bucket, start, end = span
            candidates = self._layout.buckets[bucket][1] if lacks_some else []
            slots = [slot for slot in candidates if start <= places[slot][0][1] < end]
            finish(self.partials(span, slots), divisor)

    def result(self, used: list[bool]) -> Gradient:
        """The sum, once the tree is finished."""
        self._release(1)
        return Gradient(self._sums.pop().values, used)
