"""Buffers as under DDP: every shard starts a pass from shard 0's, and only its changes last.

With `broadcast_buffers=False` there are none here. They are then each shard's own, as any
attribute.
"""

import torch
from torch import Tensor

from .._base.errors import Error
from .._distributed.group import Group
from .._state.cells import data_of, place_of, set_data, set_versions
from .flat import Flat, Layout
from .variables import BufferPlace

# Buffers' old tensors, each with the one that has taken its place.
Replaced = list[tuple[Tensor, Tensor]]


class Buffers:
    def __init__(self, layout: Layout, places: list[BufferPlace]) -> None:
        slots = {id(tensor): slot for slot, tensor in enumerate(layout.tensors)}
        self.places = [(slots[id(own)], at) for at in places if id(own := at.get()) in slots]
        self._take(layout)
        self.reshaped: dict[int, Tensor] = {}
        """The new values of those to which the rank's first shard has given another shape."""
        self._has_kept = False
        self._assigned: set[int] = set()
        # For each shard that waits in a collective: its values, their versions, and other memory
        # that it has given them.
        self._waiting: dict[int, tuple[Flat, list[int], dict[int, Tensor]]] = {}

    def _take(self, layout: Layout) -> None:
        self.layout = layout
        # As the pass began, and as the rank's first shard left them.
        self._start, self._kept = Flat(layout), Flat(layout)
        self._shapes = list(map(Tensor.size, layout.tensors))
        self._spare: list[Flat] = []

    def reshape(self, values: dict[int, Tensor]) -> None:
        """Between passes, gives buffers other shapes, as an observer of quantisation does."""
        for slot, new in values.items():
            with torch.inference_mode(False):
                set_data(self.layout.tensors[slot], new.to(self.layout.device, copy=True))
        self._take(self.layout.with_new_shapes())

    def begin_pass(self, group: Group | None) -> None:
        """With a `group`, all take rank 0's first, since a hook may have changed only those."""
        self._has_kept, self.reshaped = False, {}
        if self.layout.tensors:
            if reshaped := self._read(self._start):
                self._write(self._start, has_shards_values=False)
                self.reshape(reshaped)
                self._read(self._start)
            if group:
                self._start.broadcast(group)
            if group or self._assigned:
                self._write(self._start, has_shards_values=False)

    def pause(self, shard: int) -> None:
        if self.layout.tensors:
            values = self._spare.pop() if self._spare else Flat(self.layout)
            values.read_variables()
            versions = [tensor._version for tensor in self.layout.tensors]
            self._waiting[shard] = values, versions, self._take_other_memory()

    def enter(self, shard: int) -> None:
        """Gives the buffers a shard's values, whether it starts or goes on."""
        if shard in self._waiting:
            values, versions, moved = self._waiting.pop(shard)
            values.write_variables()
            self._spare.append(values)
            for slot, memory in moved.items():
                set_data(self.layout.tensors[slot], memory)
            set_versions(self.layout.tensors, versions)
        elif self.layout.tensors:
            self._start.write_variables()

    def end_shard(self, keeps: bool, is_inspected: bool) -> Flat | None:
        """Returns what a shard has made of the buffers, if it `keeps` that or it `is_inspected`."""
        values = self._kept if keeps else Flat(self.layout) if is_inspected else None
        if self.layout.tensors:
            self._has_kept |= keeps
            reshaped = self._read(values)
            self.reshaped = reshaped if keeps else self.reshaped
        return values

    def start_of(self, slot: int) -> Tensor:
        """A buffer's values as the pass began."""
        return self._start.slot(slot)

    def end_pass(self, keeps: bool, hold: Tensor | None, group: Group | None) -> Replaced:
        """Takes the first shard's values, and with a `group` those of rank 0, which runs shard 0.

        They stay as the pass began unless it `keeps` them, or if the device finds `hold` true.
        """
        if not self.layout.tensors:
            return []
        self._waiting.clear()
        result = self._kept if keeps and self._has_kept else self._start
        if hold is not None:
            for index in range(len(self.layout.buckets)):
                own = result.bucket(index)
                own.copy_(torch.where(hold, self._start.bucket(index), own))
        if group:
            result.broadcast(group)
        return self._write(result, has_shards_values=True)

    def _take_other_memory(self) -> dict[int, Tensor]:
        """Undoes `buffer.data = other` and `buffer.resize_`, and returns what they had given."""
        if not self._has_moved():
            return {}
        tensors, homes = self.layout.tensors, self.layout.homes
        moved = {
            # After `resize_` it still shares the memory that the next shard is going to use.
            slot: data_of(tensor).clone() if tensor.shape != homes[slot].shape else data_of(tensor)
            for slot, tensor in enumerate(tensors)
            if place_of(tensor) != place_of(homes[slot])
        }
        for slot in moved:
            set_data(tensors[slot], homes[slot])
        return moved

    def _has_moved(self) -> bool:
        tensors = self.layout.tensors
        addresses, shapes = map(Tensor.data_ptr, tensors), map(Tensor.size, tensors)
        return self.layout.addresses != list(addresses) or self._shapes != list(shapes)

    def _read(self, values: Flat | None) -> dict[int, Tensor]:
        """Copies the buffers out, and undoes assignments such as `self.count = self.count + 1`.

        Returns the values of those that had another shape.
        """
        tensors, moved, reshaped = self.layout.tensors, self._take_other_memory(), {}
        if values:
            values.read_variables()
        for slot, place in self.places:
            own, new = tensors[slot], place.get()
            if new is own:
                if slot not in moved:
                    continue
                new = moved[slot]
            if new is not None and (new.shape, new.dtype) == (own.shape, own.dtype):
                place.set(own)
                self._assigned.add(slot)
                if values:
                    values.slot(slot).copy_(new.detach())
            elif place.is_persistent and new is not None and new.dtype == own.dtype:
                place.set(own)
                reshaped[slot] = new.detach()
            elif place.is_persistent:
                raise Error(
                    f"the buffer `{place.name}` has changed its type, or is gone\n"
                    "hint: register it in its final type"
                )
            elif new is not None:
                # A cache that has grown stays the shard's own.
                place.set(new)
        return reshaped

    def _write(self, values: Flat, has_shards_values: bool) -> Replaced:
        """A buffer that was assigned to gets a new tensor, since someone may have kept the old."""
        replaced = []
        if self._assigned:
            if has_shards_values:
                self._start.write_variables()
            tensors = self.layout.tensors
            with torch.inference_mode(False):
                new = {slot: torch.empty_like(tensors[slot]) for slot in self._assigned}
            for slot, place in self.places:
                if slot in new and place.get() is tensors[slot]:
                    place.set(new[slot])
            for slot, tensor in new.items():
                replaced.append((tensors[slot], tensor))
                tensors[slot] = tensor
            self._assigned.clear()
            self.layout.note_places()
        values.write_variables()
        return replaced
