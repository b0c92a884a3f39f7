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
    """Gives this rank's indices in the engine's order, for torch's own `DataLoader`.

    Args:
        dataset: A data set with `__len__` and `__getitem__`.
        num_replicas: The number of ranks. By default, the job's.
        rank: The rank whose indices are given. By default, this process's.
        shuffle: Shuffles each epoch, and leaves out a short last batch, so that all ranks have
            as many. Without it, every sample comes exactly once, on one of the ranks.
        seed: Decides the shuffled order. It must be the same on all ranks.
        samples_per_gpu: The `batch_size` of the loader that it is for.

    Examples:
        >>> data = list(range(8))
        >>> list(isotrain.DistributedSampler(data, 2, rank=1, shuffle=False, samples_per_gpu=2))
        [2, 3, 6, 7]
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
    """A shuffling `DistributedSampler` whose batches never mix the data set's groups.

    Each group is padded with repeats to fill its batches.

    Args:
        dataset: A data set whose `flag` array has each sample's group, such as wide or tall.
        samples_per_gpu: The `batch_size` of the loader that it is for.
        num_replicas: The number of ranks. By default, the job's.
        rank: The rank whose indices are given. By default, this process's.
        seed: Decides the order. It must be the same on all ranks.

    Examples:
        >>> class Photos(list):
        ...     flag = [0, 1, 0, 1]
        >>> order = list(isotrain.GroupSampler(Photos("abcd"), samples_per_gpu=2))
        >>> sorted([sorted(order[:2]), sorted(order[2:])])
        [[0, 2], [1, 3]]
    """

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
