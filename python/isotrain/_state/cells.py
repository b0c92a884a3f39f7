"""The kinds of object that a step can change in place."""

import functools
import random
from collections import deque
from collections.abc import Hashable, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import _native

# Stands for the value of a key that a dict lacks.
ABSENT: Any = object()


class Cell:
    """A mutable object. Its contents are a shallow copy, which nobody may change."""

    is_bulk = False
    """True if `target` is a container that can be compared together with others."""

    def __init__(self, target: Any, path: str) -> None:
        self.target, self.path = target, path
        self.known: Any = None
        """Its contents when it was last looked at."""

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, contents: Any) -> None:
        raise NotImplementedError

    def holds(self, contents: Any) -> bool:
        raise NotImplementedError

    def values(self, contents: Any) -> Iterable[Any]:
        """The other objects that the contents refer to."""
        return ()

    def name(self, key: Hashable = None) -> str:
        """For messages."""
        return self.path


class DictCell(Cell):
    is_bulk = True

    def read(self) -> dict[Any, Any]:
        return dict(self.target.items())

    def write(self, contents: dict[Any, Any]) -> None:
        if list(self.target) != list(contents):
            self.target.clear()
        # Not by `update`, which for a Counter adds.
        for key, value in contents.items():
            if self.target.get(key, ABSENT) is not value:
                self.target[key] = value

    def holds(self, contents: dict[Any, Any]) -> bool:
        target = self.target
        return len(target) == len(contents) and all(
            map(is_, chain(target.values(), target), chain(contents.values(), contents))
        )

    def values(self, contents: dict[Any, Any]) -> Iterable[Any]:
        return contents.values()


class AttributesCell(DictCell):
    """An object's `__dict__`, or one of the dicts in which a module keeps its members."""

    def name(self, key: Hashable = None) -> str:
        return f"{self.path}.{key}".lstrip(".") if key else self.path


class HooksCell(DictCell):
    """A module's hooks of one kind. Their keys differ from process to process."""


class GradientHooksCell(HooksCell):
    """The hooks of all parameters, each by its parameter's index, its kind and its key."""

    KINDS = "_backward_hooks", "_post_accumulate_grad_hooks"
    is_bulk = False

    def read(self) -> dict[Any, Any]:
        return {
            (index, kind, key): hook
            for kind in self.KINDS
            if any(found := list(map(attrgetter(kind), self.target)))
            for index, hooks in enumerate(found)
            for key, hook in (hooks or {}).items()
            if not isinstance(hook, EnginesHook)
        }

    def write(self, contents: dict[Any, Any]) -> None:
        for index, kind, key in self.read():
            del getattr(self.target[index], kind)[key]
        for (index, kind, key), hook in contents.items():
            getattr(self.target[index], kind)[key] = hook

    def holds(self, contents: dict[Any, Any]) -> bool:
        return not changed_keys(contents, self.read())


class EnginesHook(functools.partial[None]):
    """A gradient hook that is no part of a shard's state."""


class SlotsCell(AttributesCell):
    is_bulk = False

    def read(self) -> dict[Any, Any]:
        return slots_of(self.target)

    def write(self, contents: dict[Any, Any]) -> None:
        for name in self.read().keys() - contents.keys():
            object.__delattr__(self.target, name)
        for name, value in contents.items():
            object.__setattr__(self.target, name, value)

    def holds(self, contents: dict[Any, Any]) -> bool:
        return not changed_keys(contents, self.read())


def slots_of(instance: object) -> dict[str, Any]:
    """The attributes that an object has in place of a `__dict__`."""
    slots = {
        name: getattr(instance, name, ABSENT)
        for kind in type(instance).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if type(member).__name__ == "member_descriptor"
    }
    return {name: value for name, value in slots.items() if value is not ABSENT}


def changed_keys(before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
    keys = chain(after, (key for key in before if key not in after))
    return [key for key in keys if before.get(key, ABSENT) is not after.get(key, ABSENT)]


class ListCell(Cell):
    """A list, a deque or a set."""

    is_bulk = True

    def read(self) -> list[Any]:
        return list(self.target)

    def write(self, contents: list[Any]) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(contents)

    def holds(self, contents: list[Any]) -> bool:
        if len(self.target) != len(contents):
            return False
        if isinstance(self.target, set):
            return self.target.issuperset(contents)
        return all(map(is_, self.target, contents))

    def values(self, contents: list[Any]) -> Iterable[Any]:
        return contents


class ArrayCell(Cell):
    def read(self) -> Any:
        return self.target.copy()

    def write(self, contents: Any) -> None:
        self.target[...] = contents

    def holds(self, contents: Any) -> bool:
        now, size = self.target, self.target.itemsize
        if size in _INTEGERS:
            return np.array_equal(now.view(f"u{size}"), contents.view(f"u{size}"))
        return bool(now.tobytes() == contents.tobytes())


class GeneratorCell(Cell):
    """A generator of torch, NumPy or Python. Its contents are what its state is made of."""

    def read(self) -> Any:
        target = self.target
        if isinstance(target, torch.Generator):
            return target.get_state()
        if isinstance(target, random.Random):
            return target.getstate()
        if isinstance(target, np.random.RandomState):
            return target.get_state(legacy=False)
        return getattr(target, "bit_generator", target).state

    def write(self, contents: Any) -> None:
        target = self.target
        if isinstance(target, torch.Generator | np.random.RandomState):
            target.set_state(contents)
        elif isinstance(target, random.Random):
            target.setstate(contents)
        else:
            getattr(target, "bit_generator", target).state = contents

    def holds(self, contents: Any) -> bool:
        return _equal_states(self.read(), contents)


def _equal_states(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_equal_states(value, second[key]) for key, value in first.items())
    same = first == second
    return bool(same.all() if isinstance(same, Tensor | np.ndarray) else same)


class TensorContents(NamedTuple):
    memory: Tensor
    """Where the tensor's `data` was."""
    values: Tensor
    version: int


class TensorCell(Cell):
    def read(self) -> TensorContents:
        memory = data_of(self.target)
        with torch.inference_mode(False):
            return TensorContents(memory, memory.clone(), self.target._version)

    def write(self, contents: TensorContents) -> None:
        if not self.lies_in(contents.memory):
            set_data(self.target, contents.memory)
        # Through `memory`, which does not count as a change for a shard's waiting backward pass.
        contents.memory.copy_(contents.values)
        set_versions([self.target], [contents.version])

    def lies_in(self, memory: Tensor) -> bool:
        return place_of(self.target) == place_of(memory)

    def holds(self, contents: TensorContents) -> bool:
        """It compares the values too, since a write to `data` leaves no other trace."""
        return (
            self.target._version == contents.version
            and self.lies_in(contents.memory)
            and have_same_bits(contents.memory, contents.values)
        )


DATA: Any = Tensor.data
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def data_of(tensor: Tensor) -> Tensor:
    """`tensor.data`, without the engine's own watch on that of a parameter."""
    data: Tensor = DATA.__get__(tensor)
    return data


def set_data(tensor: Tensor, data: Tensor) -> None:
    DATA.__set__(tensor, data)


def place_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, it takes every type, and NaN equals itself."""
    return torch.equal(_bits(first), _bits(second))


def _bits(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.resolve_neg().view(_INTEGERS[real.element_size()])


def as_bytes(tensor: Tensor) -> Tensor:
    """Its values in row-major order, whatever their type."""
    values = data_of(tensor).resolve_conj().resolve_neg()
    return values.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def checksum(tensor: Tensor) -> int:
    """Of any type of tensor, also one that no file can hold."""
    return _native.checksum(data_of(tensor).to_dense())


def set_versions(tensors: list[Tensor], versions: list[int]) -> None:
    """Sets the counts of in-place changes, by which autograd finds a saved tensor overwritten."""
    set_counters: Any = torch._C._autograd._unsafe_set_version_counter
    if _TAKES_MANY_VERSIONS:
        set_counters(tensors, versions)
    else:
        for tensor, version in zip(tensors, versions, strict=True):
            set_counters(tensor, version)


_TAKES_MANY_VERSIONS = torch.__version__ >= "2.7"
GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
)


def is_plain_tensor(value: object) -> bool:
    """True if it is dense, and has values."""
    return (
        isinstance(value, Tensor)
        and (type(value) is Tensor or isinstance(value, nn.Parameter))
        and not nn.parameter.is_lazy(value)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def is_expanded(tensor: Tensor) -> bool:
    sizes = zip(tensor.stride(), tensor.shape, strict=True)
    return any(not stride and size > 1 for stride, size in sizes)


def is_writable(tensor: Tensor) -> bool:
    """False too for what autograd has computed, which each pass makes anew."""
    return (
        is_plain_tensor(tensor)
        and tensor.is_leaf
        and not (tensor.is_inference() or tensor.is_neg() or is_expanded(tensor))
    )


def may_be_shared(values: object) -> bool:
    """Of a tensor or an array: true if other processes may write to its memory."""
    while isinstance(values, np.ndarray):
        values = values.base
    if isinstance(values, Tensor):
        return values.is_cpu and values.is_shared()
    return not isinstance(values, bytes | bytearray | None)


def storage_of(tensor: Tensor) -> int:
    """A number that tensors have in common if they are views of the same memory."""
    return tensor.untyped_storage()._cdata if is_plain_tensor(tensor) else id(tensor)


def leaf_cell(value: Any, path: str) -> Cell | None:
    """The cell of a tensor, an array or a generator, if it can be changed in place."""
    if isinstance(value, Tensor):
        return TensorCell(value, path) if is_writable(value) else None
    if isinstance(value, np.ndarray):
        can_change = value.flags.writeable and not value.dtype.hasobject
        return ArrayCell(value, path) if can_change and type(value) is np.ndarray else None
    is_generator = isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
    return GeneratorCell(value, path) if is_generator else None


def fingerprint(cell: Cell) -> Any:
    """Enough to tell later whether a cell has changed, without a copy of a tensor or an array."""
    if isinstance(cell, TensorCell):
        return cell.target.shape, checksum(cell.target)
    if isinstance(cell, ArrayCell):
        return hash(cell.target.tobytes())
    return cell.read()


CONTAINERS = dict, list, deque, set
