"""Builds a sampler that was made for one process of DDP again, for one shard."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any

import torch.utils.data

_SIZES = "num_replicas", "world_size"
# A loop sets this, and no constructor.
_POSITION = "epoch"


def _size_name(sampler: object) -> str | None:
    has_rank = isinstance(getattr(sampler, "rank", None), int)
    return next((name for name in _SIZES if has_rank and hasattr(sampler, name)), None)


def inner_of(sampler: object) -> object:
    """The sampler whose indices a batch sampler groups, if it has one."""
    inner = getattr(sampler, "sampler", None)
    return inner if isinstance(inner, Iterable) else None


def is_for_one_shard(sampler: object) -> bool:
    """True for a function of the shard and the shards, and for a sampler that has a rank."""
    if sampler is None or not isinstance(sampler, Iterable):
        return callable(sampler)
    return bool(_size_name(sampler)) or is_for_one_shard(inner_of(sampler))


def for_shard(sampler: Any, shard: int, shards: int) -> Any:
    if not isinstance(sampler, Iterable):
        return sampler(shard, shards)
    inner = inner_of(sampler)
    made: Any = for_shard(inner, shard, shards) if is_for_one_shard(inner) else inner
    if type(sampler) is torch.utils.data.BatchSampler:
        own = copy.copy(sampler)
        own.sampler = made
        return own
    changes: dict[str, Any] = {"sampler": made} if made is not inner else {}
    if size := _size_name(sampler):
        changes |= {"rank": shard, size: shards}
    try:
        # If the arguments that it has kept give the same sampler, they are all that it was given.
        if _settings(_built(sampler, {})) == _settings(sampler):
            own = _built(sampler, changes)
            if not size or (own.rank, getattr(own, size)) == (shard, shards):
                return own
    except (TypeError, ValueError, RuntimeError, AttributeError):
        pass
    name = type(sampler).__name__
    raise ValueError(
        f"the {name} is for one process, and cannot be built again for each shard\n"
        f"hint: give isotrain.DataLoader a function in its place, such as"
        f" `lambda shard, shards: {name}(dataset, num_replicas=shards, rank=shard)`"
    )


def _built(sampler: Any, changes: dict[str, Any]) -> Any:
    names = inspect.signature(type(sampler)).parameters
    arguments = {name: getattr(sampler, name) for name in names if hasattr(sampler, name)}
    return type(sampler)(**arguments | {name: changes[name] for name in changes if name in names})


def _settings(sampler: object) -> dict[str, Any]:
    own = vars(sampler).items()
    return {
        key: value
        for key, value in own
        if isinstance(value, int | float | str) and key != _POSITION and key[0] != "_"
    }
