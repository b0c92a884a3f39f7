"""The engine's sample orders, for PyTorch's own `DataLoader`."""

from collections.abc import Iterator
from typing import Any

import torch.utils.data

from .._base import checks as check
from .._distributed.job import job
from .._native import Loading
from .indexed import DatasetInfo, check_dataset, groups_of
from .source import Order, Place


class DistributedSampler(torch.utils.data.Sampler[int]):
    """This rank's indices, for batches of `samples_per_gpu`.

    With `shuffle`, a short last batch is left out, so that all ranks have as many. Without, every
    sample comes exactly once, on one of the ranks.
    """

    _keeps_groups = False

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        *,
        seed: int = 0,
        samples_per_gpu: int = 1,
    ) -> None:
        check_dataset(dataset)
        ranks = job().world_size if num_replicas is None else num_replicas
        self.num_replicas = check.whole("num_replicas", ranks)
        self.rank = check.whole("rank", job().rank if rank is None else rank, 0, ranks - 1)
        self.epoch = 0
        groups = groups_of(dataset) if self._keeps_groups else None
        if self._keeps_groups and groups is None:
            raise ValueError("dataset must have a `flag` array, with each sample's group")
        order = Order(
            batch_size=check.whole("samples_per_gpu", samples_per_gpu) * ranks,
            seed=check.whole("seed", seed, 0, 2**64 - 1),
            shuffle=check.instance("shuffle", shuffle, bool),
            training=shuffle,
            drop_last=shuffle,
        )
        # By these, the engine builds it again for each shard.
        self.dataset, self.shuffle = dataset, shuffle
        self.seed, self.samples_per_gpu = seed, samples_per_gpu
        self._loading = Loading(DatasetInfo(length=len(dataset), groups=groups), order)
        self._length: int | None = None

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch whose order is given, from 0."""
        self.epoch = check.whole("epoch", epoch, 0)

    def __iter__(self) -> Iterator[int]:
        place = Place(self.num_replicas, self.rank, self.num_replicas)
        for shards, _ in iter(
            self._loading.batches(place, self._loading.steps_of_epoch(self.epoch)).next, None
        ):
            for _, indices, _ in shards:
                yield from indices

    def __len__(self) -> int:
        if self._length is None:
            self._length = sum(1 for _ in self)
        return self._length


class GroupSampler(DistributedSampler):
    """Never mixes the groups of the data set's `flag` in a batch, and pads each with repeats."""

    _keeps_groups = True

    def __init__(
        self,
        dataset: Any,
        samples_per_gpu: int = 1,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(dataset, num_replicas, rank, seed=seed, samples_per_gpu=samples_per_gpu)
