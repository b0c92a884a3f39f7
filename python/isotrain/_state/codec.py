"""Ordinary Python objects as JSON and tensors. Nothing is pickled, and loading runs no user's code.

A value is a JSON number, string, boolean or null; `["at", path]` for an object that the script
builds itself; or `["node", index]` for an entry of a table. Objects that were one thus stay one. A
tensor is named by its contents, so that equal ones are stored once for all shards.
"""

import functools
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _native
from .._base.errors import Error
from .._base.state import bytes_of
from .cells import GENERATORS, GeneratorCell, as_bytes, is_plain_tensor, slots_of, storage_of
from .walk import ATOMS, holds_a_resource, is_ordinary

# The built-in types on which a class may be based. A subclass comes before its base.
BASES: dict[str, Any] = {
    base.__name__: base
    for base in [OrderedDict, defaultdict, dict, list, deque, set, frozenset, tuple, object]
}
FACTORIES = {kind.__name__: kind for kind in [bool, int, float, str, list, dict, set, deque]}
# Types that are made from their text.
TEXTS: dict[str, Any] = {
    kind.__name__: kind for kind in [complex, Decimal, Fraction, type(Path()), torch.device]
}
BIT_GENERATORS = {"MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"}


class Unsavable(Exception):
    """Its text is the name of the type."""


def _find_class(module: str, name: str) -> Any:
    """Among the modules that the script has imported."""
    start: Any = sys.modules.get(module)
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), start)


def _is_rebuildable(kind: Any) -> bool:
    return isinstance(kind, type) and (
        kind in BASES.values()
        or kind is Counter
        or issubclass(kind, Enum)
        or (is_ordinary(kind) and not hasattr(kind, "__del__"))
    )


class Writer:
    def __init__(
        self, paths: dict[int, str], tensors: dict[str, Tensor], bases: Iterable[Tensor] = ()
    ) -> None:
        """Copies of tensors are added to `tensors`. A view of one of `bases` is kept as a view."""
        self._bases = {storage_of(base): base for base in bases}
        self._paths, self._tensors = paths, tensors
        self.nodes: list[Any] = []
        # The objects are kept, so that no other gets their ids.
        self._seen: dict[int, tuple[int, Any]] = {}

    def write(self, value: Any) -> Any:
        """If that raises `Unsavable`, the table is as it was."""
        length = len(self.nodes)
        try:
            return self._value(value)
        except (Unsavable, RecursionError) as error:
            del self.nodes[length:]
            self._seen = {key: seen for key, seen in self._seen.items() if seen[0] < length}
            if isinstance(error, RecursionError):
                raise Unsavable("very deep structure") from None
            raise

    def _value(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) in self._paths:
            return ["at", self._paths[id(value)]]
        if id(value) not in self._seen:
            index = len(self.nodes)
            self._seen[id(value)] = index, value
            self.nodes.append(None)
            self.nodes[index] = self._node(value)
        return ["node", self._seen[id(value)][0]]

    def _node(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            array, is_scalar = np.asarray(value), isinstance(value, np.generic)
            return ["array", self._bytes(array.tobytes()), array.dtype.str, array.shape, is_scalar]
        if kind in (bytes, bytearray):
            return [kind.__name__, self._bytes(value)]
        if TEXTS.get(kind.__name__) is kind or isinstance(value, PurePath):
            return ["text", kind.__name__, str(value)]
        if kind in (range, slice):
            return [kind.__name__, *map(self._value, [value.start, value.stop, value.step])]
        if kind is torch.Size:
            return ["Size", list(value)]
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if isinstance(value, GENERATORS) and kind is not random.SystemRandom:
            device = str(value.device) if isinstance(value, torch.Generator) else None
            return [
                "generator",
                kind.__name__,
                device,
                self._value(GeneratorCell(value, "").read()),
            ]
        if not _is_rebuildable(kind) or _find_class(kind.__module__, kind.__qualname__) is not kind:
            raise Unsavable(kind.__name__)
        if isinstance(value, Enum):
            return ["enum", kind.__module__, kind.__qualname__, self._value(value.value)]
        return self._instance(value)

    def _instance(self, value: Any) -> list[Any]:
        kind = type(value)
        base = next(base for base in BASES.values() if isinstance(value, base))
        factory = getattr(value, "default_factory", None) if base is defaultdict else None
        try:
            # This fails for a class that is written in C.
            base.__new__(kind)
        except TypeError:
            raise Unsavable(kind.__name__) from None
        if kind is object or holds_a_resource(value) or factory not in (None, *FACTORIES.values()):
            raise Unsavable(kind.__name__)
        items = [] if base is object else list(base.__iter__(value))
        if issubclass(base, dict):
            items = [part for key in items for part in (key, dict.__getitem__(value, key))]
        attributes = {**slots_of(value), **(vars(value) if kind.__dictoffset__ else {})}
        return [
            "object",
            [kind.__module__, kind.__qualname__, base.__name__],
            factory.__name__ if factory else value.maxlen if base is deque else None,
            list(map(self._value, items)),
            {name: self._value(attribute) for name, attribute in attributes.items()},
        ]

    def _tensor(self, tensor: Tensor) -> list[Any]:
        if not is_plain_tensor(tensor):
            raise Unsavable("tensor that is not plain and dense")
        is_trained = tensor.is_leaf and tensor.requires_grad
        kind = [is_trained, isinstance(tensor, nn.Parameter)]
        base = self._base_of(tensor)
        if base is not None:
            place = [tensor.shape, tensor.stride(), tensor.storage_offset()]
            return ["view", self._value(base), *place, *kind]
        # Without gaps or overlaps, but in its own order, which may decide how a kernel rounds.
        strides = torch.empty_like(tensor, device="meta").stride()
        if tensor.untyped_storage().nbytes() == tensor.nbytes and strides == tensor.stride():
            self._bases[storage_of(tensor)] = tensor
        form = [str(tensor.dtype).removeprefix("torch."), tensor.shape, strides, not tensor.is_cpu]
        return ["tensor", self._store(as_bytes(tensor).cpu()), *form, *kind]

    def _base_of(self, tensor: Tensor) -> Tensor | None:
        """Another tensor in whose memory it lies, and which a resumed run has in the same form."""
        base = self._bases.get(storage_of(tensor), tensor._base if tensor.is_leaf else None)
        if base is None or base is tensor or base.dtype != tensor.dtype or tensor.is_neg():
            return None
        fills_storage = base.is_contiguous() and base.untyped_storage().nbytes() == base.nbytes
        return base if fills_storage or id(base) in self._paths or id(base) in self._seen else None

    def _bytes(self, data: bytes) -> str:
        values = torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0)
        return self._store(values)

    def _store(self, data: Tensor) -> str:
        name = f"{_native.checksum(data):016x}-{len(data)}"
        self._tensors.setdefault(name, data)
        return name


def are_alike(first: Any, second: Any, paths: dict[int, str]) -> bool:
    """Compares at any depth. What cannot be saved, such as a function, counts as alike."""
    try:
        writers = Writer(paths, {}), Writer(paths, {})
        texts = [
            repr([writer.write(value), writer.nodes])
            for writer, value in zip(writers, (first, second), strict=True)
        ]
    except Unsavable:
        return True
    return texts[0] == texts[1]


def _leaf(tensor: Tensor, is_trained: bool, is_parameter: bool) -> Tensor:
    return nn.Parameter(tensor, is_trained) if is_parameter else tensor.requires_grad_(is_trained)


class Reader:
    def __init__(
        self,
        nodes: list[Any],
        objects: dict[str, Any],
        tensors: dict[str, Tensor],
        device: torch.device,
    ) -> None:
        self._nodes, self._objects, self._tensors, self._device = nodes, objects, tensors, device
        self._made: dict[int, Any] = {}

    def read(self, value: Any) -> Any:
        match value:
            case ["at", path]:
                if path not in self._objects:
                    raise Error(f"the checkpoint refers to `{path}`, which the model does not have")
                return self._objects[path]
            case ["node", index]:
                if index not in self._made:
                    self._made[index] = self._node(index)
                return self._made[index]
        return value

    def _node(self, index: int) -> Any:
        match self._nodes[index]:
            case ["tensor", name, kind, shape, strides, is_on_device, is_trained, is_parameter]:
                dtype, device = getattr(torch, kind), self._device if is_on_device else "cpu"
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                if tensor.numel():
                    tensor.copy_(self._tensors[name].view(dtype).view(shape))
                return _leaf(tensor, is_trained, is_parameter)
            case ["view", base, shape, strides, offset, is_trained, is_parameter]:
                view = self.read(base).detach().as_strided(shape, strides, offset)
                return _leaf(view, is_trained, is_parameter)
            case ["array", name, kind, shape, is_scalar]:
                array = np.frombuffer(bytes_of(self._tensors[name]), kind).reshape(shape).copy()
                return array[()] if is_scalar else array
            case ["bytes" | "bytearray" as kind, name]:
                return (bytes if kind == "bytes" else bytearray)(bytes_of(self._tensors[name]))
            case ["text", "device", text]:
                is_models = torch.device(text).type == self._device.type != "cpu"
                return self._device if is_models else torch.device(text)
            case ["text", kind, text]:
                return TEXTS.get(kind, PurePath)(text)
            case ["range" | "slice" as kind, *ends]:
                return (range if kind == "range" else slice)(*map(self.read, ends))
            case ["Size", sizes]:
                return torch.Size(sizes)
            case ["dtype", name] if isinstance(getattr(torch, name), torch.dtype):
                return getattr(torch, name)
            case ["generator", kind, device, state]:
                return self._generator(kind, device, self.read(state))
            case ["enum", module, name, value] if issubclass(self._class(module, name), Enum):
                return self._class(module, name)(self.read(value))
            case ["object", [module, name, base], setting, items, attributes]:
                kind = self._class(module, name)
                return self._instance(index, kind, BASES[base], setting, items, attributes)
        raise Error(f"the checkpoint has a {self._nodes[index][0]}, which needs a later isotrain")

    @staticmethod
    def _class(module: str, name: str) -> Any:
        kind = _find_class(module, name)
        if not _is_rebuildable(kind):
            raise Error(
                f"the checkpoint has an object of the class {module}.{name}, which is not there\n"
                "hint: import or define it before the run"
            )
        return kind

    def _instance(
        self,
        index: int,
        kind: Any,
        base: Any,
        setting: Any,
        items: list[Any],
        attributes: dict[str, Any],
    ) -> Any:
        is_frozen = base in (tuple, frozenset)
        made = base.__new__(kind, list(map(self.read, items))) if is_frozen else base.__new__(kind)
        # Before its contents are read, since they may refer back to it.
        self._made[index] = made
        if base is defaultdict:
            defaultdict.__init__(made, FACTORIES.get(setting))
        if issubclass(base, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(made, self.read(key), self.read(value))
        elif base is deque:
            deque.__init__(made, map(self.read, items), setting)
        elif base in (list, set):
            base.__init__(made, list(map(self.read, items)))
        for name, value in attributes.items():
            if hasattr(made, "__dict__") and name not in getattr(kind, "__slots__", ()):
                vars(made)[name] = self.read(value)
            else:
                object.__setattr__(made, name, self.read(value))
        return made

    def _generator(self, kind: str, device: str | None, state: Any) -> Any:
        generator: Any
        if device:
            generator = torch.Generator("cpu" if device == "cpu" else self._device)
        elif isinstance(state, tuple):
            generator = random.Random()
        elif state["bit_generator"] in BIT_GENERATORS:
            generator = getattr(np.random, state["bit_generator"])()
            if kind in ("Generator", "RandomState"):
                generator = getattr(np.random, kind)(generator)
        else:
            raise Error(f"the checkpoint has a generator of the unknown kind {kind}")
        GeneratorCell(generator, "").write(state)
        return generator
