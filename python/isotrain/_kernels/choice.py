"""Whether a call can go to the kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .. import _native

_FOUND = _native.Kernels.find()
HAS_KERNELS = _FOUND is not None
KERNELS: _native.Kernels = _FOUND  # type: ignore[assignment]
IS_AMD = HAS_KERNELS and KERNELS.is_on_amd
_PLAIN = Tensor, nn.Parameter
_C: Any = torch._C


def is_watched() -> bool:
    """True if something records or transforms torch's operations, and would miss a kernel's."""
    return bool(
        _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or _C._get_tracing_state()
        or forward_ad._current_level >= 0
    )


def is_plain(tensor: object) -> bool:
    return (
        type(tensor) in _PLAIN
        and isinstance(tensor, Tensor)
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and _C._has_storage(tensor)
        and not tensor._is_zerotensor()
    )


def takes(*tensors: object) -> bool:
    return all(map(is_plain, tensors)) and not (_C._is_any_autocast_enabled() or is_watched())


def takes_gradient(gradient: Tensor) -> bool:
    """False in a backward pass that must itself be differentiated, or is batched."""
    return not torch.is_grad_enabled() and is_plain(gradient) and not is_watched()


def dense_layout(tensor: Tensor) -> torch.memory_format | None:
    """The tensor's memory format, or None if it is neither contiguous nor channels-last."""
    layouts = torch.contiguous_format, torch.channels_last
    return next((own for own in layouts if tensor.is_contiguous(memory_format=own)), None)


def empty(*shape: int) -> Tensor:
    """Whatever torch's default type and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")
