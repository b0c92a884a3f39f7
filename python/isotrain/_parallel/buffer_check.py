"""Warns of a buffer that each shard changes in its own way, of which only shard 0's is kept."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

from torch import nn

from .. import _native
from .._distributed.group import all_gather_json
from .._distributed.job import warn
from .._state.cells import checksum, is_plain_tensor
from .buffers import Buffers
from .flat import Flat
from .variables import buffer_places

# The first passes of a phase are checked, and then one in so many. A prime meets any period.
FIRST, EVERY = 12, 101


class _Finding(NamedTuple):
    checksum: int
    shape: list[int] | None
    """Given for a buffer that is not broadcast, since a step has made or reshaped it."""
    increase: float
    """By how much the step has raised it, if it is one number."""


class BufferCheck:
    def __init__(self, module: nn.Module, buffers: Buffers, job: _native.Job) -> None:
        self._module, self._buffers, self._job = module, buffers, job
        self._slots = {at.name: slot for slot, at in buffers.places if not at.is_statistic}
        self.is_on = self.is_due = False
        self.passes: Counter[str] = Counter()
        self._warned: set[str] = set()

    def begin_pass(self, phase: str | None) -> None:
        self.is_due = False
        if self.is_on and phase and phase != "val":
            self.passes[phase] += 1
            self.is_due = self.passes[phase] <= FIRST or self.passes[phase] % EVERY == 0
            self._shards: list[tuple[int, dict[str, _Finding]]] = []

    def note(self, values: Flat | None, samples: int) -> None:
        """Takes what one shard has made of the buffers."""
        known = set(map(id, self._buffers.layout.tensors))
        own = {name: values.slot(slot) for name, slot in self._slots.items() if values}
        made = {
            place.name: buffer
            for place in buffer_places(self._module)
            if (buffer := place.get()) is not None and id(buffer) not in known
            if is_plain_tensor(buffer)
        }
        found = {}
        for name, buffer in (own | made).items():
            is_number = name not in made and buffer.numel() == 1 and not buffer.is_complex()
            start = self._buffers.start_of(self._slots[name]).item() if is_number else 0
            if name not in self._warned:
                found[name] = _Finding(
                    checksum(buffer),
                    list(buffer.shape) if name in made else None,
                    buffer.item() - start if is_number else 0,
                )
        self._shards.append((samples, found))

    def end_pass(self, has_crossed_shards: bool) -> None:
        if not self.is_due:
            return
        shards = list(chain(*all_gather_json(self._job, self._shards)))
        samples, first = shards[0] if shards else (0, {})
        batch = sum(own for own, _ in shards)
        shared, unshared = list[str](), list[str]()
        for name, found in first.items():
            digest, shape, increase = found
            others = [_Finding(*theirs[name]) for _, theirs in shards if name in theirs]
            differs = any(other.shape == shape and other.checksum != digest for other in others)
            # Equal shards add the same to a count of their samples, which is still one shard's.
            counts_samples = increase >= samples > 1 and increase % samples == 0 and samples < batch
            if differs or (counts_samples and not (has_crossed_shards and increase % batch == 0)):
                self._warned.add(name)
                (shared if shape is None else unshared).append(name)
        for names, message in [(shared, _from_shard_0), (unshared, _own_in_each_shard)]:
            if names:
                more = f" (and {len(names) - 1} more)" if names[1:] else ""
                warn(message(f"`{names[0]}`{more}"))


def _from_shard_0(name: str) -> str:
    return (
        f"the buffer {name} learns from shard 0's samples alone: each shard changes its own,"
        " and as under DDP all then take shard 0's\n"
        "hint: have the layer all-reduce its update, as many have an option for, and pass"
        " cross_shard=True; or pass broadcast_buffers=False, to keep one for each shard"
    )


def _own_in_each_shard(name: str) -> str:
    return (
        f"the buffer {name} got its shape after the model was wrapped, so each shard keeps its"
        " own, and they differ. DDP would give all shard 0's\n"
        "hint: register it in its final shape"
    )
