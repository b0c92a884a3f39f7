"""The script's own group of `torch.distributed`, as the engine's transport."""

import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

engines_call = threading.local()


def has_torch_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class LentCollectives:
    """What the native module calls. The tensors are flat."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group

    def _call(self, collective: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        engines_call.is_running = True
        try:
            collective(*args, group=self.group, **kwargs)
        finally:
            engines_call.is_running = False

    def broadcast(self, values: Tensor, root: int) -> None:
        self._call(dist.broadcast, values, group_src=root)

    def all_gather(self, output: Tensor, own: Tensor) -> None:
        self._call(dist.all_gather, list(output.split(len(own))), own.clone())

    def all_to_all(self, output: Tensor, own: Tensor, received: list[int], sent: list[int]) -> None:
        self._call(dist.all_to_all_single, output, own, received, sent)

    def sum(self, values: Tensor) -> None:
        self._call(dist.all_reduce, values)
