"""A state dict as named tensors, for a checkpoint. Nothing is pickled.

The tensor `structure` is the UTF-8 of a JSON value, in which an object is a tag and its contents.
"""

import json
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.state import bytes_of, json_as_tensor
from .._base.storable import restored, storable
from .codec import Reader, Unsavable, Writer

STRUCTURE = "structure"
SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set}
MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


def encode(state: object, owner: str) -> dict[str, Tensor]:
    """The tensors may share the state's memory. A checkpoint copies them."""
    tensors: dict[str, Tensor] = {}

    def store(tensor: Tensor, place: str) -> list[Any]:
        name, own = f"{len(tensors)}{place.replace('::', ':')}", tensor.detach()
        is_strided = own.layout == torch.strided
        if is_strided and not own.is_contiguous():
            # A copy has strides without gaps or overlaps, which `decode` can make again.
            own = own.to("cpu", copy=True)
        tensors.update(storable({name: own}))
        return [name, own.stride() if is_strided else None]

    def plain(value: Any, place: str) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": store(value, place)}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            array = np.asarray(value)
            name, _ = store(torch.from_numpy(array.flatten().view(np.uint8)), place)
            return {"array": [name, array.dtype.str, array.shape, isinstance(value, np.generic)]}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in MAPPINGS.values():
            pairs = [[plain(key, place), plain(value[key], f"{place}.{key}")] for key in value]
            return {type(value).__name__: pairs}
        if type(value) not in (list, tuple, set, deque):
            return other(value, place)
        items = [plain(item, f"{place}.{at}") for at, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        return items if isinstance(value, list) else {type(value).__name__: items}

    def other(value: Any, place: str) -> Any:
        writer = Writer({}, tensors)
        try:
            return {"object": json.dumps([writer.write(value), writer.nodes])}
        except Unsavable as error:
            bases = [int, float, str] + ([] if hasattr(value, "_fields") else [list, tuple])
            for base in bases:
                if isinstance(value, base):
                    return plain(base(value), place)
            raise TypeError(
                f"a checkpoint cannot hold {owner}'s state{place}, a {error}\n"
                "hint: it holds tensors, arrays, numbers and strings, in containers and in objects"
                " of classes that can be imported"
            ) from None

    structure = json_as_tensor(plain(state, ""))
    return tensors | {STRUCTURE: structure}


def decode(parts: Mapping[str, Tensor]) -> Any:
    tensors = restored(parts)

    def revive(tagged: dict[str, Any]) -> Any:
        ((tag, contents),) = tagged.items()
        match tag, contents:
            case "tensor", [name, None]:
                return tensors[name].clone()
            case "tensor", [name, strides]:
                # In its own memory order, which may decide how a kernel rounds.
                saved = tensors[name]
                return torch.empty_strided(saved.shape, strides, dtype=saved.dtype).copy_(saved)
            case "array", [name, kind, shape, is_scalar]:
                array = tensors[name].numpy().copy().view(kind).reshape(shape)
                return array[()] if is_scalar else array
            case "deque", [items, longest]:
                return deque(items, longest)
            case "object", text:
                value, nodes = json.loads(text)
                return Reader(nodes, {}, tensors, torch.device("cpu")).read(value)
        return SEQUENCES[tag](contents) if tag in SEQUENCES else MAPPINGS[tag](dict(contents))

    return json.loads(bytes_of(tensors[STRUCTURE]), object_hook=revive)
