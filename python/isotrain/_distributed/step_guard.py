"""Refuses calls of `torch.distributed` in a step, unless each rank has one shard."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from .._base.context import Now
from .._base.errors import count
from .link import has_torch_group, own_call

COLLECTIVE = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|broadcast|reduce|gather|scatter|send|recv|(\w+_)?barrier)"
)


@contextmanager
def refusing_collectives_in_steps(shards: int, ranks: int) -> Iterator[None]:
    """With several shards a rank, a step's collective would pair the wrong shards, or hang."""
    if shards == ranks or not has_torch_group():
        yield
        return

    def guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if Now.step and not getattr(own_call, "is_running", False):
                raise ValueError(
                    f"the step calls torch.distributed ({name}), which needs one shard a rank,"
                    f" and there are {shards} shards on {count(ranks, 'rank')}\n"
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
