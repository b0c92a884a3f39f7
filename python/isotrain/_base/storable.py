"""Tensors of any type and layout, as the dense ones that safetensors can hold.

A tensor that it cannot hold becomes parts, whose names end in `::` and what they are.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .errors import Error

FILE_TYPES = {
    "bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "bfloat16",
    "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "complex64",
}  # fmt: skip
# The methods that give a layout's parts.
SPARSE_PARTS = {
    "sparse_coo": ["_indices", "_values"],
    "sparse_csr": ["crow_indices", "col_indices", "values"],
    "sparse_bsr": ["crow_indices", "col_indices", "values"],
    "sparse_csc": ["ccol_indices", "row_indices", "values"],
    "sparse_bsc": ["ccol_indices", "row_indices", "values"],
}


def _name_of(kind: object) -> str:
    return str(kind).removeprefix("torch.")


def is_storable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and _name_of(tensor.dtype) in FILE_TYPES


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Most stay the objects that they are."""
    parts = {}
    for name, tensor in tensors.items():
        layout = _name_of(tensor.layout)
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        is_known = layout == "strided" or layout in SPARSE_PARTS
        if is_wrapper or tensor.is_quantized or tensor.is_nested or not is_known:
            raise Error(
                f"no checkpoint can hold `{name}`, a {type(tensor).__name__} of {tensor.dtype}"
                " without plain values\nhint: keep it outside the model, or convert it first"
            )
        if is_storable(tensor):
            parts[name] = tensor
        elif layout == "strided":
            values = tensor.detach().resolve_conj().contiguous().unsqueeze(-1)
            parts[f"{name}::{_name_of(tensor.dtype)}"] = values.view(torch.uint8)
        else:
            own = {method: getattr(tensor.detach(), method)() for method in SPARSE_PARTS[layout]}
            own["size"] = torch.tensor(tensor.shape, dtype=torch.int64, device="cpu")
            if tensor.is_sparse:
                own["is_coalesced"] = torch.tensor(tensor.is_coalesced(), device="cpu")
            parts |= storable({f"{name}::{layout}.{key.lstrip('_')}": own[key] for key in own})
    return parts


def restored(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `storable`."""
    tensors, sparse = {}, dict[tuple[str, str], dict[str, Tensor]]()
    for name, tensor in parts.items():
        owner, _, kind = name.rpartition("::")
        if owner and isinstance(dtype := vars(torch).get(kind), torch.dtype):
            name, tensor = owner, tensor.view(dtype).squeeze(-1)
            owner, _, kind = name.rpartition("::")
        layout, _, part = kind.partition(".")
        if owner and layout in SPARSE_PARTS:
            sparse.setdefault((owner, layout), {})[part] = tensor
        else:
            tensors[name] = tensor
    return tensors | {name: _sparse(layout, own) for (name, layout), own in sparse.items()}


def overwrite(own: Tensor, values: Tensor) -> None:
    """`own.copy_(values)`, which for a sparse tensor may change the number of its values."""
    if own.layout == torch.strided:
        own.detach().copy_(values)
        return
    with torch.no_grad():
        moved = values.to(own.device, own.dtype)
        (own if own.is_sparse else own.resize_as_sparse_(moved)).copy_(moved)


def _sparse(layout: str, parts: dict[str, Tensor]) -> Tensor:
    given: list[Any] = [parts[method.lstrip("_")] for method in SPARSE_PARTS[layout]]
    given.append(parts["size"].tolist())
    if layout == "sparse_coo":
        tensor = torch.sparse_coo_tensor(*given, check_invariants=True)
        return tensor.coalesce() if parts["is_coalesced"] else tensor
    return torch.sparse_compressed_tensor(
        *given, layout=getattr(torch, layout), check_invariants=True
    )
