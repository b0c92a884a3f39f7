"""Shows the shards as the world of `torch.distributed` to code that runs outside a step.

Constructors, hooks and pipelines that were written for DDP ask for their rank and the world's size.
The answers must not depend on the number of processes.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from .._base.errors import Error
from .._base.frames import caller
from .._base.patching import patched
from .._native import Job, even_cut
from .group import Group, all_gather_json
from .torch_world import TorchWorld
from .world import Call, World

# The collectives whose result does not depend on what the other shards would have given.
ONE_WAY = "barrier", "broadcast"


class AskedRank(int):
    """The rank that `FirstShard` gives. Its type shows which objects have kept the answer."""


class FirstShard(World):
    """A process as the first of its shards. In a collective it speaks for all of them."""

    noun = "shard"

    def __init__(self, group: Group, shards: int) -> None:
        super().__init__(group, shards)
        self.deal()
        self.on_exchange: Callable[[Call], None] = lambda _: None
        """Called for a collective to which each shard might have given a value of its own."""

    def deal(self) -> None:
        """Takes the shards that this process has among the present ranks."""
        job = self.group.job
        self.local = range(*even_cut(self.size, job.world_size, job.rank))
        self.rank = AskedRank(self.local[0])

    def _meet(self, call: Call) -> Any:
        if self.size > 1 and not call.name.startswith(ONE_WAY):
            self.on_exchange(call)
        self.group.job.meet(call.name)
        headers = all_gather_json(self.group.job, [call.header] * len(self.local))
        return self._finish([call] * len(self.local), list(chain(*headers)))


class _OneShard(World):
    noun = "shard"

    def _meet(self, call: Call) -> Any:
        if self.size > 1:
            raise Error(
                f"{caller(call.frame)} calls {call.name}, but the shards read their data one by"
                " one\nhint: a sampler or a pipeline may ask for its rank, and call no collective"
            )
        return super()._meet(call)


@functools.cache
def _one_of(shards: int) -> tuple[World, TorchWorld]:
    world = _OneShard(Group(Job.single()), shards)
    return world, TorchWorld(world, "cpu")


@contextmanager
def as_shard(shard: int, shards: int) -> Iterator[None]:
    """It works in a loader's worker too. Collectives are refused, unless there is one shard."""
    world, torch_world = _one_of(shards)
    with patched(world, {"rank": shard}), torch_world.of_shards():
        yield


def keepers_of_the_rank(objects: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """By its path, each attribute that holds an `AskedRank`, with its owner and its name."""
    return {
        f"{path}.{key}".lstrip("."): (owner, key)
        for path, owner in objects.items()
        if isinstance(attributes := getattr(owner, "__dict__", None), dict)
        for key, value in attributes.items()
        if type(value) is AskedRank
    }
