"""A short stand-in for a sample or a batch, by which ranks and resumes compare their data."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.state import bytes_of
from .._state.cells import as_bytes, checksum
from .._state.walk import is_ordinary

DEEPEST = 8
# Another processor or library may round an augmentation differently, by far less than this.
TOLERANCE = 1e-3
MOST_SUMMED = 1 << 16


class Digest(NamedTuple):
    exact: str
    form: str
    """A hash of what rounding cannot change: shapes, text, and small sets of integers."""
    size: float
    tilt: float
    """The sum of the magnitudes of the other values, and a sum that depends on their order."""


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield value.detach() if value.layout == torch.strided else value.to_dense()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        yield _as_tensor(np.asarray(value))
    elif isinstance(value, str):
        # The same file may have another path on another host.
        yield "a path" if "/" in value and " " not in value else value
    elif isinstance(value, Number | bytes):
        yield value
    elif hasattr(value, "getbands"):
        yield _as_tensor(np.asarray(value))
    elif depth < DEEPEST:
        for member in _members(value):
            yield from _leaves(member, depth + 1)


def _as_tensor(array: Any) -> Tensor:
    """Not by `from_numpy`, which a torch before 2.3 lacks under NumPy 2."""
    kind = "float64" if array.dtype.kind == "f" else "uint8" if array.itemsize == 1 else "int64"
    data = bytearray(array.astype(kind).tobytes())
    flat = torch.frombuffer(data, dtype=getattr(torch, kind)) if data else torch.empty(0)
    return flat.reshape(array.shape)


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        # Their order may follow a set's.
        return [value[key] for key in sorted(value, key=repr)]
    if isinstance(value, list | tuple | np.ndarray):
        return list(np.ravel(value) if isinstance(value, np.ndarray) else value)
    is_record = dataclasses.is_dataclass(value) or type(value).__name__ == "DataContainer"
    if (is_record or is_ordinary(type(value))) and not callable(value):
        return _members(getattr(value, "__dict__", {}))
    return []


def digest(value: Any) -> Digest:
    exact, form = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8)
    size = tilt = 0.0
    for leaf in _leaves(value):
        if isinstance(leaf, float):
            leaf = torch.tensor(leaf, dtype=torch.float64, device="cpu")
        if not isinstance(leaf, Tensor):
            form.update(str(leaf).encode(errors="replace"))
        elif not (leaf.is_quantized or leaf.is_nested or leaf.is_meta):
            plain = leaf.as_subclass(Tensor).cpu()
            form.update(repr(list(plain.shape)).encode())
            if plain.is_floating_point() or plain.dtype == torch.uint8:
                exact.update(str(checksum(plain)).encode())
                some = plain.flatten()[:: plain.numel() // MOST_SUMMED + 1]
                values = some.double().nan_to_num(0, 0, 0)
                size += values.abs().sum().item()
                tilt += values.dot(torch.arange(1, len(values) + 1).to(values).sin()).item()
            else:
                form.update(bytes_of(as_bytes(plain)))
    exact.update(form.digest())
    return Digest(exact.hexdigest(), form.hexdigest(), size, tilt)


def are_close(first: Any, second: Any) -> bool:
    """Of two digests, or the lists that JSON makes of them."""
    one, other = Digest(*first), Digest(*second)
    difference = max(abs(one.size - other.size), abs(one.tilt - other.tilt))
    is_near = one.form == other.form and difference <= TOLERANCE * one.size
    return one.exact == other.exact or is_near
