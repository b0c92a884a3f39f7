"""Exact digests of batches and tensors, for a step's fingerprint. None waits for a device.

`crates/isotrain/src/parallel/digest.rs` gives the same for the same tensors.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._base.containers import is_data_container
from .._device.device import Device

DEEPEST = 8
NUMBERS = {bool, int, float}
WORDS = {1: torch.uint8, 2: torch.int16}


def _has_plain_values(tensor: Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided
    return not is_special and bool(tensor.numel() and tensor.data_ptr())


def _condensed(tensor: Tensor) -> Tensor:
    """The sums of the rows of its bits, as integers that wrap around. Any order gives the same."""
    words = tensor.view(-1).view(WORDS.get(tensor.element_size(), torch.int32))
    in_rows = len(words) - len(words) % _native.ROW_WORDS
    rows = words[:in_rows].view(in_rows // _native.ROW_WORDS, _native.ROW_WORDS)
    return torch.cat([rows.sum(1, dtype=words.dtype), words[in_rows:]])


class PendingDigest:
    """The sum of some hashes, of which a device's are still on their way."""

    def __init__(
        self, device: Device, tensors: Iterable[tuple[int, Tensor]], text: bytes = b""
    ) -> None:
        """Each tensor comes with its place among others."""
        on_host, self._copies = [], []
        for place, tensor in tensors:
            if not _has_plain_values(tensor):
                continue
            if not tensor.is_contiguous() or tensor.is_conj() or tensor.requires_grad:
                tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
            if tensor.is_cpu:
                on_host.append((place, tensor.shape, tensor))
            elif device.has_streams and tensor.device == device.torch:
                words = _condensed(tensor)
                copy = torch.empty(len(words), dtype=words.dtype, device="cpu", pin_memory=True)
                self._copies.append((place, tensor.shape, copy.copy_(words, non_blocking=True)))
            else:
                on_host.append((place, tensor.shape, _condensed(tensor).cpu()))
        self._known = _native.digest_all(on_host, text)
        self._arrived = device.record_event() if self._copies else None

    def read(self) -> int:
        """Waits for the work that came before it, and for none that came later."""
        if self._arrived is not None:
            self._arrived.synchronize()
            self._known = (self._known + _native.digest_all(self._copies, b"")) % 2**64
            self._arrived, self._copies = None, []
        return self._known


def members_of(value: Any) -> Iterable[Any]:
    """Of a container, or of a record that carries tensors, such as mmengine's data samples."""
    if isinstance(value, Mapping):
        # Their order may follow a set's.
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return value
    if is_data_container(value):
        return [value.data]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    is_record = hasattr(type(value), "to") and not callable(value)
    return members_of(getattr(value, "__dict__", {})) if is_record else ()


def _is_path(text: str) -> bool:
    return "/" in text and (text[0] == "/" or " " not in text or "." in text[-5:-1])


def digest_of(value: Any, device: Device) -> PendingDigest:
    """Of the tensors, arrays, numbers and text in it. Paths may differ between hosts."""
    tensors, further, level, entered = [], [], [value], set()
    for _ in range(DEEPEST):
        deeper: list[Any] = []
        for own in level:
            kind = type(own)
            if isinstance(own, Tensor):
                tensors.append(own)
            elif kind in NUMBERS or (kind in (list, tuple) and NUMBERS.issuperset(map(type, own))):
                further.append(repr(own).encode())
            elif isinstance(own, str):
                further += [] if _is_path(own) else [own.encode(errors="replace")]
            elif isinstance(own, np.ndarray | np.generic):
                further += [] if own.dtype.hasobject else [own.tobytes()]
            elif kind in (list, tuple, dict):
                deeper += members_of(own)
            elif id(own) not in entered:
                entered.add(id(own))
                deeper += members_of(own)
        if not (level := deeper):
            break
    return PendingDigest(device, enumerate(tensors), b"\0".join(further))
