"""Gives each shard the sampler that upstream would build for the GPU of its number."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

from .._base.patching import patched
from .._base.upstream import is_upstreams
from .._data.loader import DataLoader
from .._distributed.job import InStep
from .._distributed.stand_in import FirstShard, as_shard
from .._state.reach import copied
from .._state.tracker import Tracker
from .options import ConfigError

# Builds upstream's loader, for the rank that `torch.distributed` gives.
Build = Callable[[], "data.DataLoader[Any]"]
SEED_SHARER = "sync_random_seed"


def built_for(build: Build, shard: int, shards: int, seed: int) -> "data.DataLoader[Any]":
    """A sampler would ask rank 0 for the seed, in a collective. Every shard knows it already."""

    def known_seed(given: object = None, *_: object, **keywords: Any) -> object:
        given = keywords.get("seed", given)
        return given if isinstance(given, int) else seed

    with ExitStack() as stack:
        for module in list(sys.modules.values()):
            if SEED_SHARER in getattr(module, "__dict__", ()):
                stack.enter_context(patched(module, {SEED_SHARER: known_seed}))
        stack.enter_context(as_shard(shard, shards))
        return build()


def _set_epoch(loader: "data.DataLoader[Any]", epoch: int) -> None:
    for sampler in (loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def _batches_of(loader: "data.DataLoader[Any]") -> Iterable[list[Any]]:
    if loader.batch_sampler is None or isinstance(loader.dataset, data.IterableDataset):
        raise ConfigError(
            f"the loader of the {type(loader.dataset).__name__} has no batches of indices\n"
            "hint: isotrain.Runner trains on streams, with an isotrain.DataLoader"
        )
    return loader.batch_sampler


class Iterations(data.Sampler[list[Any]]):
    """One shard's batches from `start` to `end`, through as many epochs as that takes.

    Upstream's endless samplers keep their position in a generator, so each pass builds a new one.
    """

    def __init__(self, build: Build, start: int, end: int) -> None:
        self._build, self._start, self._end = build, start, end

    def __len__(self) -> int:
        return self._end - self._start

    def __iter__(self) -> Iterator[list[Any]]:
        return itertools.islice(self._endless(self._build()), self._start, self._end)

    @staticmethod
    def _endless(loader: "data.DataLoader[Any]") -> Iterator[list[Any]]:
        for epoch in itertools.count():
            _set_epoch(loader, epoch)
            is_empty = True
            for batch in _batches_of(loader):
                is_empty = False
                yield batch
            if is_empty:
                raise ConfigError(
                    "the training data has no batch\nhint: with drop_last, each shard needs a"
                    " whole one"
                )


class ShardLoaders:
    """One loader of the config, as all shards have it. They share the data set."""

    def __init__(self, build: Build, shards: int, seed: int) -> None:
        self.build, self._shards, self._seed = build, shards, seed
        self.first = self.of_shard(0)
        """What hooks see. The engine does not read through it."""
        self._in_use: list[Tracker] = []
        self._seen_by_hooks = self._tracker(self.first)
        self.epoch = 0

    def of_shard(self, shard: int) -> "data.DataLoader[Any]":
        return built_for(self.build, shard, self._shards, self._seed)

    def _tracker(self, loader: "data.DataLoader[Any]") -> Tracker:
        return Tracker({"sampler": _batches_of(loader)}, lambda value: value is loader.dataset)

    def by_epoch(self) -> DataLoader:
        loaders = list(map(self.of_shard, range(self._shards)))
        self._in_use = list(map(self._tracker, loaders))
        return self._for_engine(lambda shard, _: _batches_of(loaders[shard]))

    def by_iteration(self, start: int, end: int) -> DataLoader:
        return self._for_engine(
            lambda shard, _: Iterations(lambda: self.of_shard(shard), start, end)
        )

    def for_validation(self) -> DataLoader:
        """The batches that one process would make, dealt out in turn. None is padded or dropped."""
        loader = self._for_engine(self._whole_pass())
        loader._is_per_shard = True
        return loader

    def validation_steps(self) -> int:
        return math.ceil(len(self._whole_pass()) / self._shards)

    def _whole_pass(self) -> data.BatchSampler:
        samples = range(len(self.first.dataset))  # type: ignore[arg-type]
        return data.BatchSampler(samples, self.first.batch_size or 1, drop_last=False)

    def _for_engine(self, batch_sampler: object) -> DataLoader:
        first = self.first
        # Upstream's own `worker_init_fn` only seeds, which the engine does for each sample.
        starts: Any = getattr(first.worker_init_fn, "func", first.worker_init_fn)
        only_seeds = is_upstreams(starts) and starts.__name__ == "worker_init_fn"
        loader = DataLoader(
            first.dataset,
            batch_sampler=batch_sampler,
            seed=self._seed,
            num_workers=first.num_workers,
            collate_fn=first.collate_fn,
            timeout=first.timeout or None,
            prefetch=first.prefetch_factor or 2,
            worker_init_fn=None if only_seeds else first.worker_init_fn,
        )
        loader._parts.shards = self._shards
        return loader

    def pass_on_changes(self) -> None:
        """Before an epoch, gives all shards' samplers what hooks have changed in the first's."""
        self._seen_by_hooks.look(by_script=True, thoroughly=True)
        if changes := self._seen_by_hooks.encode():
            for tracker in self._in_use:
                tracker.apply(changes)

    def read(self, shard: int, validates: bool) -> Iterator[Any]:
        """A pass for a hook, in this process. It leaves no trace in the data that is trained on."""
        if validates:
            batches: Iterable[Any] = itertools.islice(self._whole_pass(), shard, None, self._shards)
        else:
            loader = self.of_shard(shard)
            _set_epoch(loader, self.epoch)
            batches = _batches_of(loader)
        dataset = copied(self.first.dataset)
        for indices in batches:
            with as_shard(shard, self._shards):
                batch = self.first.collate_fn([dataset[index] for index in indices])
            yield batch


class LoaderView(data.DataLoader[Any]):
    """The loader that hooks find on the runner: that of shard 0, or of the shard that is running.

    It derives from torch's only since upstream's hooks check the type.
    """

    def __init__(self, loaders: ShardLoaders, validates: bool) -> None:
        vars(self).update(vars(loaders.first))
        self.loaders, self._validates = loaders, validates
        # The engine starts its workers anew by itself, when a hook has changed the data set.
        vars(self)["persistent_workers"] = False

    def __len__(self) -> int:
        if self._validates:
            return self.loaders.validation_steps()
        return len(self.loaders.first)

    def __iter__(self) -> Any:
        # torch's loader draws its workers' seed here. mmengine's loop by iterations starts one
        # before the weights are initialised, which are to be the same for the same seed.
        torch.empty((), dtype=torch.int64).random_()
        is_in_shard = InStep.world and not isinstance(InStep.world, FirstShard)
        return self.loaders.read(dist.get_rank() if is_in_shard else 0, self._validates)
