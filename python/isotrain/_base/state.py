"""Bytes and JSON as tensors, which is all that a checkpoint's files hold."""

import ctypes
import json

import torch
from torch import Tensor


def json_as_tensor(value: object) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def bytes_of(tensor: Tensor) -> bytes:
    """Of a contiguous tensor on the CPU. A torch before 2.3 cannot go through NumPy 2."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
