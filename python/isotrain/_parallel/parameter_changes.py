"""Lets a step change a parameter, as a momentum teacher, a clamp or a data-dependent start does.

Each shard starts from the values that the pass began with, and shard 0's changes last. A copy of
all parameters in every pass would cost too much, so one is taken just before a write: the usual
ways of writing are intercepted. The first pass copies them all, and so finds those that are written
in other ways. Large ones are then copied to a file.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import filterfalse
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from .._base.compiler import has_compiled, is_compiling, never_compiled, only_inlined
from .._base.errors import Error
from .._base.patching import patched
from .._distributed.averaging import in_one_piece
from .._distributed.group import Group
from .._state.cells import DATA, TensorCell, TensorContents, have_same_bits, storage_of
from .flat import Layout
from .set_aside import SetAside

# From this size on, a parameter is set aside.
LARGE_BYTES = 1 << 20

# What is written through `detach` changes the parameter's version, as these others do.
WRITERS = [
    "__iadd__", "__imul__", "__isub__", "__itruediv__", "__setitem__", "add_", "addcdiv_",
    "addcmul_", "clamp_", "clamp_max_", "clamp_min_", "clip_", "copy_", "detach", "div_", "fill_",
    "index_copy_", "lerp_", "masked_fill_", "mul_", "normal_", "sub_", "uniform_", "zero_",
]  # fmt: skip

_version, _requires_grad = attrgetter("_version"), attrgetter("requires_grad")


class ParameterChanges:
    def __init__(self, layout: Layout, is_shared: bool, group: Group) -> None:
        """It `is_shared` if the rank has, or may get, several shards."""
        self._layout, self._is_shared, self._job = layout, is_shared, group.job
        self._cells = [TensorCell(tensor, "") for tensor in layout.tensors]
        self._slots = {id(tensor): slot for slot, tensor in enumerate(layout.tensors)}
        self._is_in_pass = self._undoes = self._compares = self._is_trial = False
        # Those that a step has written to without being intercepted, and also without a trace.
        self._unannounced: set[int] = set()
        self._traceless: set[int] = set()
        self._own: dict[int, dict[int, TensorContents]] = {}
        self._own_flags: dict[int, list[bool]] = {}
        self._aside = SetAside()
        self.may_be_discarded = False
        """True while a pass is audited."""
        self.changed: set[int] = set()
        """The parameters that one of this rank's shards may have changed in this pass."""

    def expect_writes_through(self, objects: Iterable[object]) -> None:
        """A model that has kept a parameter's `data` can write to it at any time, unseen."""
        aliases = {
            storage_of(value)
            for value in objects
            if isinstance(value, Tensor) and id(value) not in self._slots and value.is_leaf
        }
        for slot, tensor in enumerate(self._layout.tensors):
            if storage_of(tensor) in aliases:
                self._traceless.add(slot)
                self._unannounced.add(slot)

    def intercepting(self) -> AbstractContextManager[None]:
        if not self._is_shared and self._job.world_size == 1:
            return nullcontext()
        return patched(nn.Parameter, self._interceptors)

    @functools.cached_property
    def _interceptors(self) -> dict[str, object]:
        before_write = never_compiled(type(self)._before_write)

        def announcing(method: Callable[..., Any], leaves_trace: bool) -> Callable[..., Any]:
            def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                # A compiled graph must be the same whether a rank has one shard or several.
                if not is_compiling() and self._is_in_pass and id(tensor) in self._slots:
                    before_write(self, self._slots[id(tensor)], leaves_trace)
                return method(tensor, *args, **kwargs)

            return only_inlined(call)

        writers = WRITERS if self._is_shared else []
        methods = {name: announcing(getattr(Tensor, name), True) for name in writers}
        data = property(announcing(DATA.__get__, False), announcing(DATA.__set__, True))
        return {**methods, "data": data}

    def _before_write(self, slot: int, leaves_trace: bool) -> None:
        self._fetch(slot)
        if self._undoes and slot not in self._start and not self._has_trace(slot):
            self._start[slot] = self._cells[slot].read()
        self._announced.add(slot)
        if not leaves_trace:
            self._exposed.add(slot)

    def _fetch(self, slot: int) -> None:
        if slot in self._aside.places:
            home = self._layout.homes[slot]
            values = self._aside.take(slot, home)
            self._start[slot] = TensorContents(home, values, self._versions[slot])

    def _has_trace(self, slot: int) -> bool:
        tensor = self._layout.tensors[slot]
        return (tensor._version, tensor.data_ptr()) != (self._versions[slot], self._addresses[slot])

    def begin_pass(self, is_first: bool, is_trial: bool) -> None:
        """A trial's changes must be undone, so it too copies all parameters."""
        self._is_in_pass = True
        is_trial |= self.may_be_discarded
        self._undoes = self._is_shared or is_trial
        self._compares = self._undoes and (is_first or is_trial)
        self._flags = list(map(_requires_grad, self._layout.tensors)) if self._undoes else []
        self._own_flags, self._is_trial = {}, is_trial
        self._take_as_start()

    def _take_as_start(self) -> None:
        tensors = self._layout.tensors
        self._versions, self._addresses = list(map(_version, tensors)), self._layout.addresses
        self._announced: set[int] = set()
        self._exposed: set[int] = set()
        self._own, self.changed = {}, set()
        self._start = {slot: self._cells[slot].read() for slot in self._unannounced if self._undoes}
        self._aside.clear()
        for slot, home in enumerate(self._layout.homes if self._compares else []):
            if slot in self._start:
                continue
            # Trials come again and again, and a file would slow them.
            is_filed = not tensors[slot].requires_grad or (home.is_cpu and not self._is_trial)
            if not (is_filed and home.nbytes >= LARGE_BYTES and self._aside.put(slot, home)):
                # On the host, since a device may have no room for a second model.
                values = home.to("cpu", copy=True)
                self._start[slot] = TensorContents(home, values, self._versions[slot])

    def _find_changes(self) -> set[int]:
        """Those of the running shard."""
        tensors = self._layout.tensors
        slots = self._exposed | self._traceless
        if self._versions != list(map(_version, tensors)) or self._addresses != list(
            map(Tensor.data_ptr, tensors)
        ):
            slots |= set(filter(self._has_trace, range(len(tensors))))
        self.changed |= slots
        return slots

    def leave(self, shard: int, keeps: bool, is_done: bool) -> None:
        """Undoes a shard's changes, after noting them if it `keeps` them."""
        slots = self._find_changes()
        if not self._undoes:
            return
        # A comparison at each collective would take too long, so only the first ones have it.
        if self._compares and (is_done or shard not in self._own):
            # Compiled code is not intercepted, but the compiler is while it looks at a parameter.
            if has_compiled():
                self._announced.clear()
            unknown = {*self._start, *self._aside.places} - (slots & self._announced)
            unequal = set(filter(self._is_unequal, filterfalse(self._has_trace, unknown)))
            self._traceless |= unequal
            self.changed |= unequal
            slots |= unequal
        self._own[shard] = {slot: self._cells[slot].read() for slot in slots if keeps}
        for slot in slots:
            self._undo(slot)
        flags = list(map(_requires_grad, self._layout.tensors))
        if flags != self._flags:
            self._own_flags[shard] = flags
            self._set_flags(self._flags)

    def _is_unequal(self, slot: int) -> bool:
        if slot in self._aside.places:
            return not self._aside.holds(slot, self._layout.homes[slot])
        home, values, _ = self._start[slot]
        return not have_same_bits(home.to(values.device), values)

    def _undo(self, slot: int) -> None:
        home = self._layout.homes[slot]
        self._fetch(slot)
        if slot not in self._start:
            if self._cells[slot].lies_in(home):
                raise Error(
                    f"the step changes the parameter `{self._layout.names[slot]}` in a way that it"
                    " did not in the first step, and that the engine saw too late to give the next"
                    " shard the old values\nhint: make the change through the parameter's `data`"
                )
            self._start[slot] = TensorContents(home, home.clone(), self._versions[slot])
        if slot not in self._announced:
            self._unannounced.add(slot)
        self._cells[slot].write(self._start[slot])

    def enter(self, shard: int) -> None:
        for slot, contents in self._own.get(shard, {}).items():
            self._cells[slot].write(contents)
        if flags := self._own_flags.pop(shard, None):
            self._set_flags(flags)

    def _set_flags(self, flags: list[bool]) -> None:
        """A GAN's step may freeze a part of the model for a while."""
        for tensor, flag in zip(self._layout.tensors, flags, strict=True):
            if tensor.requires_grad != flag:
                tensor.requires_grad_(flag)

    def end_pass(self, first_shard: int | None) -> None:
        """Keeps the changes of the rank's first shard, if it is given."""
        self._is_in_pass = False
        if first_shard is not None:
            self.enter(first_shard)
        self._own, self._start = {}, {}
        self._aside.clear()

    def share(self, slots: Iterable[int], group: Group) -> None:
        """Gives every rank rank 0's values of the parameters that any shard has changed."""
        self._layout.copy_assigned_data()
        if self._job.world_size > 1:
            in_one_piece([self._layout.homes[slot] for slot in slots], group.broadcast)

    def pending(self) -> list[int]:
        """What this rank's shards have changed so far, the running one included."""
        self._find_changes()
        return sorted(self.changed)

    def begin_update(self) -> None:
        """An optimizer's changes are no shard's own: all go on from them."""
        self._is_in_pass = False

    def end_update(self) -> None:
        self._is_in_pass = True
        self._layout.copy_assigned_data()
        self._take_as_start()
