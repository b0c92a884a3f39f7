"""What `torch.utils.data.get_worker_info` says in a worker, and in a shard's stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor
from torch.utils.data._utils import collate, worker

from .._base.patching import patched


class _Info(worker.WorkerInfo):
    """Notes whether the data set has asked which worker it is."""

    asked: ClassVar[set[str]] = set()

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "num_workers", "seed"):
            _Info.asked.add(name)
        return super().__getattribute__(name)


def asked_fields() -> set[str]:
    """Those that were read since `as_worker` was last entered."""
    return _Info.asked


@contextmanager
def as_worker(place: tuple[int, int, int] | None, dataset: Any) -> Iterator[None]:
    """`place` is the id, the number of workers and a seed. Without one, this is no worker."""
    fields: dict[str, Any] = dict(zip(["id", "num_workers", "seed"], place or (), strict=False))
    info = _Info(**fields, dataset=dataset) if place else None
    _Info.asked = set()
    stackers: Any = collate.default_collate_fn_map
    stack = stackers[Tensor]

    def stack_in_plain_memory(*args: Any, **keywords: Any) -> Any:
        """In a worker, torch would stack into a file in /dev/shm."""
        with patched(worker, {"_worker_info": None}):
            return stack(*args, **keywords)

    stackers[Tensor] = stack_in_plain_memory
    try:
        with patched(worker, {"_worker_info": info}):
            yield
    finally:
        stackers[Tensor] = stack
