"""torch's process-wide settings, which a step may change for a while with a context manager."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import parametrize

from .._kernels import stand_ins

_C: Any = torch._C
_FLAGS = [
    "cudnn_benchmark", "cudnn_deterministic", "cudnn_enabled", "mkldnn_enabled",
]  # fmt: skip
_ATTENTION = ["cudnn", "flash", "math", "mem_efficient"]


def _of_module(name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return lambda: getattr(parametrize, name), lambda value: setattr(parametrize, name, value)


# How each is read, and how it is set.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    *((getattr(_C, f"_get_{flag}"), getattr(_C, f"_set_{flag}")) for flag in _FLAGS),
    *(
        (getattr(_C, f"_get_{kind}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{kind}"))
        for kind in _ATTENTION
        if hasattr(_C, f"_set_sdp_use_{kind}")
    ),
    _of_module("_cache_enabled"),
    _of_module("_cache"),
    (stand_ins.are_set, stand_ins.set_all),
]


class TorchGlobals:
    def __init__(self) -> None:
        self._values = [read() for read, _ in _SETTINGS]

    def restore(self) -> None:
        for (read, write), value in zip(_SETTINGS, self._values, strict=True):
            if read() is not value:
                write(value)

    def restore_for_a_new_shard(self) -> None:
        """It must not find the weights that `parametrize.cached` keeps for another."""
        self.restore()
        parametrize._cache = {}
