"""`split_optimizer` (ZeRO-1): each rank updates some whole parameters, and sends them to the rest.

`crates/isotrain/src/runner/split.rs` is the same in Rust.
"""

import functools
from collections.abc import Iterable, Mapping
from itertools import groupby, islice, pairwise
from typing import Any

import torch
from torch import Tensor

from .._base.errors import Error
from .._data.hashing import PendingDigest, digest_of
from .._distributed.averaging import in_one_piece
from .._distributed.group import all_gather_json
from .._native import decode_tensors, encode_tensors
from .._parallel.replica import Replica
from .._state import state_dict as state_codec

# A smaller parameter is copied into one message with others.
OWN_MESSAGE_BYTES = 1 << 18


def state_is_split() -> Error:
    return Error(
        "the optimizer's state is split over the ranks, so none can read or change all of it\n"
        "hint: the run's checkpoints have it, and resume with or without split_optimizer"
    )


def _in_memory_order(tensor: Tensor) -> Tensor:
    """A channels-last tensor is contiguous in that order."""
    if tensor.layout != torch.strided:
        return tensor
    return tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _refuse_overlaps(names: list[str], parameters: list[Tensor]) -> None:
    def extent(tensor: Tensor) -> tuple[int, int]:
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in sizes)
        return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()

    named = zip(names, parameters, strict=True)
    extents = sorted((*extent(own), name) for name, own in named if own.numel())
    for (_, end, name), (start, _, other) in pairwise(extents):
        if start <= end:
            raise ValueError(
                f"split_optimizer cannot update `{name}` and `{other}` on different ranks, since"
                " they share memory\nhint: make them one parameter"
            )


class Split:
    """The rank that updates each parameter, for one optimizer. Every rank makes the same calls."""

    def __init__(self, replica: Replica, optimized: Iterable[Tensor]) -> None:
        """The ranks get equal shares of those `optimized` parameters that need a gradient."""
        layout, given = replica.parameters, set(map(id, optimized))
        _refuse_overlaps(layout.names, layout.tensors)
        trained = [id(own) in given and own.requires_grad for own in layout.tensors]
        self._replica, self._ranks = replica, replica.group.job.world_size
        self._owners = layout.native.owners(self._ranks, trained)
        self.is_own = [owner == replica.group.job.rank for owner in self._owners]
        self.parameters = layout.tensors
        self.slots = {id(parameter): slot for slot, parameter in enumerate(self.parameters)}
        self._loaded = ""

    def slots_of(self, tensors: Iterable[Tensor]) -> list[int]:
        return [self.slots[id(own)] for own in tensors if id(own) in self.slots]

    def serve(self, replica: Replica) -> None:
        """Goes on in a later run."""
        is_same_model = list(map(id, replica.parameters.tensors)) == list(self.slots)
        if not is_same_model or replica.group.job.world_size != self._ranks:
            raise ValueError("optimizer was split for another model or other ranks: make a new one")
        self._replica = replica

    def note_loaded(self, state: object) -> None:
        """Takes a whole state that the optimizer was given, which must be alike on all ranks."""
        self._loaded = f"{digest_of(state, self._replica.device).read():016x}"

    def compare_ranks(self, slots: list[int], settings: Mapping[str, object]) -> None:
        """Before an update, whose exchange would hide what a script has done on some ranks."""
        replica, job = self._replica, self._replica.group.job
        if self._ranks == 1:
            return
        facts = {name: str(value) for name, value in settings.items()}
        facts["the digest of the state that the optimizer was given"] = self._loaded
        # While the CPU runs ahead of a device, it cannot read a digest.
        if slots and replica.hold is None:
            weights = [self.parameters[slot] for slot in slots]
            gradients = [own.grad for own in weights if own.grad is not None]
            for name, tensors in [("the weights' digest", weights), ("the gradient's", gradients)]:
                digest = PendingDigest(replica.device, enumerate(map(_in_memory_order, tensors)))
                facts[name] = f"{digest.read():016x}"
        try:
            job.agree("updates", facts)
        except Error:
            # It names the parameter.
            replica.check_ranks_are_equal()
            raise

    def share(self, slots: list[int], gradients: bool = False) -> None:
        """After an update, gives every rank the owners' values of these parameters or gradients."""
        group = self._replica.group
        by_owner = sorted(slots if self._ranks > 1 else [], key=self._owners.__getitem__)
        for owner, owned in groupby(by_owner, self._owners.__getitem__):
            small = []
            for slot in owned:
                tensor: Any = self.parameters[slot].grad if gradients else self.parameters[slot]
                values = _in_memory_order(tensor)
                if values.is_contiguous() and values.nbytes >= OWN_MESSAGE_BYTES:
                    group.broadcast(values.view(-1), owner)
                else:
                    small.append(values)
                torch.autograd.graph.increment_version(tensor)
            in_one_piece(small, functools.partial(group.broadcast, root=owner))

    def gather(self, own: Mapping[Any, Any]) -> dict[Any, Any]:
        """Gives rank 0 all ranks' entries. They go one at a time, so messages stay small."""
        job, whole = self._replica.group.job, dict(own)
        job.meet("gathering the optimizer's state for a checkpoint")
        self.compare_ranks([], {})
        entries = iter(own.items() if job.rank else ())
        for _ in range(max(all_gather_json(job, len(own)))):
            sent = [state_codec.encode(entry, "the optimizer") for entry in islice(entries, 1)]
            parts = job.gather_parts(list(map(encode_tensors, sent)))
            whole.update(state_codec.decode(decode_tensors(part)) for part in parts)
        return whole
