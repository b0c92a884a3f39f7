"""Hands a batch from a worker to its rank, without /dev/shm or a descriptor for each tensor.

Small tensors go through the pipe. All large ones of a batch share one anonymous file in memory,
which the rank maps and closes.
"""

import os
import pickle
import tempfile
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import torch

from .._base.packing import ALIGNMENT, block_of, memory_of, pack, unpack

LARGEST_IN_PIPE = 64 << 10

# The bytes for the pipe, and the descriptor of any file.
Message = tuple[bytes, int | None]


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("isotrain-batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def encode(value: Any) -> Message:
    packed, blocks = pack(value)
    places: list[bytes | tuple[int, int]] = []
    large, length = {}, 0
    for block in blocks:
        if len(block) <= LARGEST_IN_PIPE:
            places.append(memory_of(block).tobytes())
        else:
            large[length] = block
            places.append((length, length + len(block)))
            length += -(-len(block) // ALIGNMENT) * ALIGNMENT
    descriptor = _anonymous_file() if large else None
    if descriptor is not None:
        with open(descriptor, "wb", closefd=False) as file:
            file.truncate(length)
            for start, block in large.items():
                file.seek(start)
                file.write(memory_of(block))
    return pickle.dumps((packed, places, length)), descriptor


def send(pipe: Connection, message: Message) -> None:
    data, descriptor = message
    pipe.send_bytes(data)
    if descriptor is not None:
        reduction.send_handle(pipe, descriptor, 0)
        os.close(descriptor)


def receive(pipe: Connection) -> Any:
    packed, places, length = pickle.loads(pipe.recv_bytes())
    mapped: Any = None
    if length:
        descriptor = reduction.recv_handle(pipe)
        try:
            # Python's own `mmap` would keep a descriptor for as long as the batch lives.
            mapped = torch.UntypedStorage.from_file(f"/dev/fd/{descriptor}", False, length)
        finally:
            os.close(descriptor)
    blocks = [block_of(at) if isinstance(at, bytes) else mapped[at[0] : at[1]] for at in places]
    return unpack(packed, blocks)
