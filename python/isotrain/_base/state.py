"""A state dict as named tensors, for a checkpoint. Nothing is pickled.

The tensor `structure` is the UTF-8 of a JSON value, in which an object is a tag and its contents.
"""

import ctypes
import json
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

STRUCTURE = "structure"
SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set}
MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


def encode(state: object, owner: str) -> dict[str, Tensor]:
    """The tensors may share the state's memory. A checkpoint copies them."""
    tensors: dict[str, Tensor] = {}

    def store(tensor: Tensor, place: str) -> str:
        name = f"{len(tensors)}{place}"
        # A copy has strides without gaps or overlaps, which `decode` can make again.
        is_dense = tensor.is_contiguous()
        tensors[name] = tensor.detach() if is_dense else tensor.detach().to("cpu", copy=True)
        return name

    def plain(value: Any, place: str) -> Any:
        if isinstance(value, Tensor):
            name = store(value, place)
            return {"tensor": [name, tensors[name].stride()]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            array = np.asarray(value)
            name = store(torch.from_numpy(array.flatten().view(np.uint8)), place)
            return {"array": [name, array.dtype.str, array.shape, isinstance(value, np.generic)]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) in MAPPINGS.values():
            pairs = [[plain(key, place), plain(value[key], f"{place}.{key}")] for key in value]
            return {type(value).__name__: pairs}
        # A defaultdict or a named tuple would come back as a plain one, and only after a resume.
        if not isinstance(value, list | tuple | set | deque) or hasattr(value, "_fields"):
            raise TypeError(
                f"a checkpoint cannot hold {owner}'s state{place}, a {type(value).__name__}\n"
                "hint: it holds tensors, arrays, numbers and strings, in plain lists and dicts"
            )
        items = [plain(item, f"{place}.{at}") for at, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        return (
            items
            if isinstance(value, list)
            else {"set" if isinstance(value, set) else "tuple": items}
        )

    structure = json_as_tensor(plain(state, ""))
    return tensors | {STRUCTURE: structure}


def json_as_tensor(value: object) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def bytes_of(tensor: Tensor) -> bytes:
    """Of a contiguous tensor on the CPU. A torch before 2.3 cannot go through NumPy 2."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def decode(tensors: Mapping[str, Tensor]) -> Any:
    def revive(tagged: dict[str, Any]) -> Any:
        ((tag, contents),) = tagged.items()
        match tag, contents:
            case "tensor", [name, strides]:
                # In its own memory order, which may decide how a kernel rounds.
                saved = tensors[name]
                return torch.empty_strided(saved.shape, strides, dtype=saved.dtype).copy_(saved)
            case "array", [name, kind, shape, is_scalar]:
                array = tensors[name].numpy().copy().view(kind).reshape(shape)
                return array[()] if is_scalar else array
            case "deque", [items, longest]:
                return deque(items, longest)
        return SEQUENCES[tag](contents) if tag in SEQUENCES else MAPPINGS[tag](dict(contents))

    return json.loads(bytes_of(tensors[STRUCTURE]), object_hook=revive)
