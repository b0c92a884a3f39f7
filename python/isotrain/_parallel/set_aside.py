"""Copies of tensors that will hardly be needed again, in a temporary file and not in memory."""

import tempfile
from contextlib import suppress
from io import FileIO

import torch
from torch import Tensor

from .._base.packing import memory_of
from .._state.cells import checksum


class SetAside:
    def __init__(self) -> None:
        self._file: FileIO | None = None
        self.places: dict[int, tuple[int, int]] = {}
        """By key, each copy's offset and checksum."""

    def put(self, key: int, tensor: Tensor) -> bool:
        """False if the file cannot take it, as on a full disk."""
        block = tensor.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)
        with suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            offset = self._file.seek(0, 2)
            if self._file.write(memory_of(block)) == len(block):
                self.places[key] = offset, checksum(tensor)
            else:
                self._file.truncate(offset)
        return key in self.places

    def holds(self, key: int, tensor: Tensor) -> bool:
        return self.places[key][1] == checksum(tensor)

    def take(self, key: int, like: Tensor) -> Tensor:
        assert self._file
        values = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        self._file.seek(self.places.pop(key)[0])
        self._file.readinto(memory_of(values.view(-1).view(torch.uint8)))
        return values

    def clear(self) -> None:
        if self._file:
            self._file.close()
        self._file, self.places = None, {}
