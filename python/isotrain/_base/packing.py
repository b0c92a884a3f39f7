"""Pickles a value for another process of the job, with its tensors' memory apart.

torch would write the whole storage of each view. Here a block is only the memory that is in use.
Strides, alignment and overlaps are kept, since they may decide how a kernel rounds.
"""

import ctypes
import io
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ALIGNMENT = 64
# What pickling raises for an object that it cannot take.
ERRORS = pickle.PicklingError, TypeError, AttributeError


class _View(NamedTuple):
    block: int
    offset: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


class Packed(NamedTuple):
    pickled: bytes
    views: list[_View]


def _as_subclass(tensor: Tensor, kind: type[Tensor], attributes: dict[str, Any]) -> Tensor:
    made = tensor.as_subclass(kind)
    vars(made).update(attributes)
    return made


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Tensor or value.layout != torch.strided:
            return None
        if value.is_quantized or value.is_nested or value.is_meta:
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors), value
            self.tensors.append(value.detach().cpu().resolve_conj().resolve_neg())
        return self._numbers[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor) and kind not in (Tensor, nn.Parameter):
            inherited = ["__reduce_ex__", "__torch_dispatch__"]
            if all(getattr(kind, name) is getattr(Tensor, name) for name in inherited):
                return _as_subclass, (value.as_subclass(Tensor), kind, vars(value))
        return NotImplemented


def _extent(tensor: Tensor) -> tuple[int, int, int]:
    """Its storage's address, and the range of bytes that it uses there."""
    size, first = tensor.element_size(), int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = sum((side - 1) * stride for side, stride in steps) + 1 if tensor.numel() else 0
    return tensor.untyped_storage().data_ptr(), first * size, (first + length) * size


def pack(value: Any) -> tuple[Packed, list[Tensor]]:
    """The blocks are flat tensors of bytes, which share the value's memory."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    tensors, views = pickler.tensors, {}
    spans: list[list[Any]] = []
    for (address, start, end), number in sorted((_extent(t), n) for n, t in enumerate(tensors)):
        tensor = tensors[number]
        if not spans or spans[-1][0] != address or start >= spans[-1][2]:
            spans.append([address, start - start % ALIGNMENT, end, tensor])
        span = spans[-1]
        span[2] = max(span[2], end)
        offset = (start - span[1]) // tensor.element_size()
        views[number] = _View(len(spans) - 1, offset, tensor.dtype, tensor.shape, tensor.stride())
    blocks = []
    for _, start, end, tensor in spans:
        storage = tensor.untyped_storage()
        length = max(0, min(end, storage.nbytes()) - start)
        blocks.append(_empty(torch.uint8).set_(storage, start, (length,), (1,)))
    return Packed(file.getvalue(), [views[number] for number in range(len(tensors))]), blocks


def _empty(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def unpack(packed: Packed, blocks: list[torch.UntypedStorage]) -> Any:
    tensors = [
        _empty(view.dtype).set_(blocks[view.block], view.offset, view.shape, view.strides)
        for view in packed.views
    ]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Tensor:
            return tensors[number]

    return Unpickler(io.BytesIO(packed.pickled)).load()


def memory_of(block: Tensor) -> memoryview:
    """It is valid while the block lives."""
    return memoryview((ctypes.c_char * len(block)).from_address(block.data_ptr()))


def block_of(data: bytes) -> torch.UntypedStorage:
    block = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    ctypes.memmove(block.data_ptr(), data, len(data))
    return block.untyped_storage()


def dumps(value: Any) -> bytes:
    packed, blocks = pack(value)
    return pickle.dumps((packed, [memory_of(block).tobytes() for block in blocks]))


def loads(data: bytes) -> Any:
    """Only for what `dumps` has made in this job. Nothing in a file is ever unpickled."""
    packed, blocks = pickle.loads(data)
    return unpack(packed, list(map(block_of, blocks)))
