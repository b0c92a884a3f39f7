"""Flat buckets for gradients, optimizer state and copies of buffers."""

import dataclasses
import functools
from itertools import compress

import torch
from torch import Tensor

from .. import _native
from .._distributed.group import Group
from .._state.cells import data_of, is_expanded, set_data, storage_of
from .variables import Variable

# A bucket, and a range of its elements.
Span = tuple[int, int, int]
# Most models use the same few in every step.
MOST_KEPT_SPANS = 1024


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One call, and on a GPU few kernels, for many tensors."""
    if targets:
        torch._foreach_copy_(targets, sources)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Layout:
    """The core's places for some variables. They never depend on the number of ranks."""

    def __init__(self, variables: list[Variable], cap_bytes: int, device: torch.device) -> None:
        self.names = [variable.names[0] for variable in variables]
        self.tensors, self.device = [variable.tensor for variable in variables], device
        self._may_move = [variable.may_move for variable in variables]
        self._variables, self._cap_bytes = variables, cap_bytes
        self.specs = [
            (
                variable.names,
                tensor.shape,
                tensor.stride(),
                str(tensor.dtype),
                tensor.element_size(),
            )
            for variable, tensor in zip(variables, self.tensors, strict=True)
        ]
        self.native = _native.Layout(self.specs, cap_bytes)
        self.slots, self.buckets = self.native.slots(), self.native.buckets()
        self.dtypes = [self.tensors[slots[0]].dtype for _, slots in self.buckets]
        self.spans = functools.lru_cache(16)(self.native.spans)
        self.byte_ranges = functools.lru_cache(16)(self._byte_ranges)
        self.has_gaps = False
        """True if a tensor's strides are not those of its slot."""
        for variable, (_, strides) in zip(variables, self.slots, strict=True):
            # An expanded tensor cannot be written to, and fused kernels take none with gaps.
            if list((tensor := variable.tensor).stride()) != strides:
                if variable.shares_memory and not is_expanded(tensor):
                    self.has_gaps = True
                else:
                    tensor.data = tensor.data.contiguous()
        self.note_places()

    def _byte_ranges(self, used: tuple[bool, ...]) -> list[tuple[int, int, int]]:
        """Each slot's bucket, start and length without its padding. An unused one is empty."""
        return [
            (bucket, start * size, shape.numel() * size * is_used)
            for ((bucket, start, _), _), (_, shape, _, _, size), is_used in zip(
                self.slots, self.specs, used, strict=True
            )
        ]

    def with_new_shapes(self) -> "Layout":
        pairs = zip(self._variables, self.tensors, strict=True)
        variables = [dataclasses.replace(variable, tensor=tensor) for variable, tensor in pairs]
        return Layout(variables, self._cap_bytes, self.device)

    def note_places(self) -> None:
        self.homes = list(map(data_of, self.tensors))
        """The memory of each tensor, to which a write does not count as a change for autograd."""
        self.homes_by_bucket = [[self.homes[slot] for slot in slots] for _, slots in self.buckets]
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self._strides = list(map(Tensor.stride, self.tensors))
        self.storages = set(map(storage_of, self.tensors))

    def copy_assigned_data(self) -> None:
        """Turns `weight.data = other` into a copy of the values, in the weight's first strides.

        A checkpoint would not know that the two share memory, and a fused optimizer would pair a
        gradient's elements with the wrong weights.
        """
        addresses, strides = map(Tensor.data_ptr, self.tensors), map(Tensor.stride, self.tensors)
        if self.addresses == list(addresses) and self._strides == list(strides):
            return
        for slot, tensor in enumerate(self.tensors):
            shape, first_strides = self.specs[slot][1], self._strides[slot]
            has_moved = tensor.data_ptr() != self.addresses[slot] and not self._may_move[slot]
            # Another shape is an error that `Variables.check_unchanged` names.
            if (has_moved or tensor.stride() != first_strides) and tensor.shape == shape:
                with torch.inference_mode(False):
                    values = data_of(tensor)
                    set_data(tensor, values.new_empty_strided(shape, first_strides).copy_(values))
        self.note_places()


class Flat:
    """One value for each element of a layout, zero at first.

    A bucket is allocated on first use, so frozen parameters need no gradient or optimizer memory.
    """

    def __init__(self, layout: Layout, only: list[bool] | None = None) -> None:
        """With `only`, it has those slots alone, which must be neighbours in each bucket."""
        self.layout = layout
        self._windows: dict[int, tuple[int, int]] = {}
        for (bucket, start, end), _ in compress(layout.slots, only or []):
            self._windows[bucket] = self._windows.get(bucket, (start,))[0], end
        self._buckets: dict[int, Tensor] = {}
        self._slots: dict[int, Tensor] = {}
        self._spans: dict[Span, Tensor] = {}

    def has_slot(self, slot: int) -> bool:
        return self.layout.slots[slot][0][0] in self._buckets

    def allocated(self) -> list[Tensor | None]:
        return list(map(self._buckets.get, range(len(self.layout.buckets))))

    def bucket(self, index: int) -> Tensor:
        if index not in self._buckets:
            start, end = self._windows.get(index, (0, self.layout.buckets[index][0]))
            length, dtype = end - start, self.layout.dtypes[index]
            # An ordinary tensor, also if its first use is under `torch.inference_mode`.
            with torch.inference_mode(False):
                self._buckets[index] = torch.zeros(length, dtype=dtype, device=self.layout.device)
        return self._buckets[index]

    def slot(self, index: int) -> Tensor:
        """A slot in its tensor's shape."""
        if index not in self._slots:
            (bucket, start, _), strides = self.layout.slots[index]
            start -= self._windows.get(bucket, (0,))[0]
            with torch.inference_mode(False):
                view = self.bucket(bucket).as_strided(self.layout.specs[index][1], strides, start)
                self._slots[index] = view.detach()
        return self._slots[index]

    def slots(self, indices: list[int]) -> list[Tensor]:
        return list(map(self.slot, indices))

    def span(self, span: Span) -> Tensor:
        """Complex values come as pairs of real ones, which every sum and norm can take."""
        if span not in self._spans:
            if len(self._spans) > MOST_KEPT_SPANS:
                self._spans.clear()
            bucket, start, end = span
            with torch.inference_mode(False):
                self._spans[span] = as_real(self.bucket(bucket)[start:end]).view(-1)
        return self._spans[span]

    @functools.cached_property
    def _slots_by_bucket(self) -> list[list[Tensor]]:
        return [self.slots(slots) for _, slots in self.layout.buckets]

    def read_variables(self) -> None:
        """Copies the layout's own tensors in."""
        for own, homes in zip(self._slots_by_bucket, self.layout.homes_by_bucket, strict=True):
            copy_all(own, homes)

    def write_variables(self) -> None:
        """Copies the values out, into the layout's own tensors."""
        for own, homes in zip(self._slots_by_bucket, self.layout.homes_by_bucket, strict=True):
            copy_all(homes, own)

    def broadcast(self, group: Group) -> None:
        for index in range(len(self.layout.buckets)):
            group.broadcast(self.bucket(index))


def broadcast_variables(layout: Layout, group: Group) -> None:
    """Gives every rank rank 0's values, with one bucket in memory at a time."""
    for index, (_, slots) in enumerate(layout.buckets if group.job.world_size > 1 else []):
        flat, tensors = Flat(layout), [layout.homes[slot] for slot in slots]
        copy_all(flat.slots(slots), tensors)
        group.broadcast(flat.bucket(index))
        copy_all(tensors, flat.slots(slots))
