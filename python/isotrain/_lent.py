"""The script's own `torch.distributed`: as the engine's transport, and as a step's mistake."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ._context import Now

COLLECTIVE = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|broadcast|reduce|gather|scatter|send|recv|(\w+_)?barrier)"
)
_engines_call = threading.local()


def has_torch_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class LentCollectives:
    """What the native module calls. The tensors are flat."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group

    def _call(self, collective: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        _engines_call.is_running = True
        try:
            collective(*args, group=self.group, **kwargs)
        finally:
            _engines_call.is_running = False

    def broadcast(self, values: Tensor, root: int) -> None:
        self._call(dist.broadcast, values, group_src=root)

    def all_gather(self, output: Tensor, own: Tensor) -> None:
        self._call(dist.all_gather, list(output.split(len(own))), own.clone())

    def all_to_all(self, output: Tensor, own: Tensor, received: list[int], sent: list[int]) -> None:
        self._call(dist.all_to_all_single, output, own, received, sent)

    def sum(self, values: Tensor) -> None:
        self._call(dist.all_reduce, values)


@contextmanager
def refusing_collectives_in_steps(shards: int, ranks: int) -> Iterator[None]:
    """With several shards a rank, a step's collective would pair the wrong shards, or hang."""
    if shards == ranks or not has_torch_group():
        yield
        return

    def guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if Now.step and not getattr(_engines_call, "is_running", False):
                raise ValueError(
                    f"the step calls torch.distributed ({name}), which needs one shard a rank,"
                    f" and there are {shards} shards on {ranks} rank(s)\n"
                    f"hint: use --nproc {shards}, or do not call init_process_group"
                )
            return method(*args, **kwargs)

        return call

    methods = {n: m for n, m in vars(dist.ProcessGroup).items() if COLLECTIVE.match(n)}
    for name, method in methods.items():
        setattr(dist.ProcessGroup, name, guarded(name, method))
    try:
        yield
    finally:
        for name, method in methods.items():
            setattr(dist.ProcessGroup, name, method)
