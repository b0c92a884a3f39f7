"""The engine's loader, on isotrain's images or on any map-style data set."""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from .._base import checks as check
from .._device.device import Device
from .._distributed.job import job
from .._native import Images
from .batches import ShardedBatch
from .collate import collate
from .source import (
    CPU,
    DatasetInfo,
    Order,
    Place,
    Source,
    check_dataset,
    fingerprint_of,
    numbers_of,
)
from .workers import Reader


class DataLoader:
    """Batches whose samples and augmentation follow from the seed and the position alone.

    `batch_size` counts the samples of all ranks together. `dataset` is a part of an `ImageData`, or
    has `__len__` and `__getitem__`. If it has a `flag` array, a shard's batch never mixes its
    groups. With `balanced`, every class of its `targets` comes equally often.

    `num_workers` are threads for an `ImageData` (default 1), and otherwise processes (default 0).
    `drop_last`, which leaves out an epoch's short last batch, is by default as `shuffle`.
    Validation sees each sample once, in order. The engine decides `pin_memory` and
    `persistent_workers` for itself.

    Iterating gives this rank's part of each batch, and moves on to the next epoch. That counts as
    training if it shuffles. A short batch may have no part for the last ranks.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool | None = None,
        seed: int = 0,
        num_workers: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool | None = None,
        balanced: bool = False,
        prefetch: int = 2,
        worker_init_fn: Callable[[int], object] | None = None,
        pin_memory: bool = True,
        persistent_workers: bool = True,
    ) -> None:
        is_native = isinstance(dataset, Images)
        if is_native and (collate_fn or worker_init_fn):
            raise ValueError("collate_fn and worker_init_fn are not for an ImageData's images")
        if not is_native:
            check_dataset(dataset)
        self.dataset = dataset
        self.batch_size = check.whole("batch_size", batch_size)
        usual = not (is_native and dataset.is_val)
        self.shuffle = usual if shuffle is None else check.instance("shuffle", shuffle, bool)
        self.seed = check.whole("seed", seed, 0, 2**64 - 1)
        workers = int(is_native) if num_workers is None else num_workers
        self.num_workers = check.whole("num_workers", workers, 0, 256)
        self.collate_fn = check.function("collate_fn", collate_fn) or collate
        self.balanced = check.instance("balanced", balanced, bool)
        self.prefetch = check.whole("prefetch", prefetch, 0, 1024)
        self.worker_init_fn = check.function("worker_init_fn", worker_init_fn)
        self.epoch = 0
        # The number that `build_dataloader` has sized the batch for.
        self._shards: int | None = None
        self._drop_last = (
            None if drop_last is None else check.instance("drop_last", drop_last, bool)
        )
        self._training = self.shuffle
        self._source: Source | None = None

    def __len__(self) -> int:
        return self._open().loading.steps_per_epoch

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next iteration, from 0."""
        self.epoch = check.whole("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Any]:
        ranks = job().world_size
        for step in self._next_epoch(Place(ranks, job().rank, ranks)):
            for batch in step._shards:
                yield batch.on_device(CPU)

    def _next_epoch(
        self, place: Place, fills: bool = False, device: Device = CPU
    ) -> Iterator[ShardedBatch]:
        source = self._open()
        steps = source.loading.steps_of_epoch(self.epoch)
        self.epoch += 1
        with source.reading(), closing(source.batches(place, steps, fills, device)) as batches:
            for step in batches:
                step._unreadable.warn()
                yield step

    def _for(self, training: bool) -> "DataLoader":
        """A copy for one use, which later changes leave alone."""
        own = copy.copy(self)
        own._training, own._source = training, None
        if not training:
            own.shuffle, own.balanced, own._drop_last = False, False, False
        own._source = own._open(fingerprint_of(self.dataset))
        return own

    def _open(self, fingerprint: int = 0) -> Source:
        """Only ranks and resumes need the `fingerprint`."""
        if self._source:
            return self._source
        order = Order(
            batch_size=self.batch_size,
            seed=self.seed,
            training=self._training,
            shuffle=self.shuffle,
            drop_last=self.shuffle if self._drop_last is None else self._drop_last,
            balanced=self.balanced,
            num_workers=self.num_workers,
            prefetch=self.prefetch,
        )
        if isinstance(self.dataset, Images):
            return Source(self.dataset, order, None)
        if self.balanced and not hasattr(self.dataset, "targets"):
            raise ValueError("balanced needs a data set with `targets`, each sample's class")
        info = DatasetInfo(
            length=len(self.dataset),
            groups=numbers_of(self.dataset, "flag"),
            classes=numbers_of(self.dataset, "targets") if self.balanced else None,
            fingerprint=fingerprint,
        )
        reader = Reader(self.dataset, self.collate_fn, self.num_workers, self.worker_init_fn)
        return Source(info, order, reader)


def build_dataloader(
    dataset: Any,
    samples_per_gpu: int,
    workers_per_gpu: int = 0,
    num_gpus: int = 1,
    dist: bool = True,
    shuffle: bool = True,
    *,
    seed: int | None = None,
    shards: int | None = None,
    **options: Any,
) -> DataLoader:
    """A `DataLoader` by mmcv's arguments, with `samples_per_gpu` for each of `shards`.

    Those default to the ranks, or without `dist` to `num_gpus`. A `Runner` takes them from here.
    """
    if shards is None:
        shards = job().world_size if dist else check.whole("num_gpus", num_gpus)
    batch_size = check.whole("samples_per_gpu", samples_per_gpu) * check.whole("shards", shards)
    workers = check.whole("workers_per_gpu", workers_per_gpu, 0, 256)
    loader = DataLoader(
        dataset, batch_size, shuffle=shuffle, seed=seed or 0, num_workers=workers, **options
    )
    loader._shards = shards
    return loader
