"""The engine's loader, on isotrain's images or on any map-style data set."""

import copy
import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch.utils.data

from . import _checks as check
from ._collate import collate, opened
from ._job import job
from ._native import Batches, Images, Loading, ShardedBatch
from ._workers import Reader


class Opened(NamedTuple):
    loading: Loading
    # Keeps any workers running.
    reading: Callable[[], AbstractContextManager[None]]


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
        self._opened: Opened | None = None

    def __len__(self) -> int:
        return self._open().loading.steps_per_epoch

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next iteration, from 0."""
        self.epoch = check.whole("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Any]:
        def start(loading: Loading, epoch: int) -> Batches:
            return loading.epoch(epoch, job().rank, job().world_size)

        for step in self._epoch(start):
            for _, batch in step._shards():
                yield opened(batch, None)

    def _epoch(self, start: Callable[[Loading, int], Batches]) -> Iterator[ShardedBatch]:
        loading, reading = self._open()
        batches = start(loading, self.epoch)
        self.epoch += 1
        with reading():
            try:
                yield from iter(batches.next, None)
            finally:
                batches.close()

    def _for(self, training: bool) -> "DataLoader":
        """A copy for one use, which later changes leave alone."""
        own = copy.copy(self)
        own._training, own._opened = training, None
        if not training:
            own.shuffle, own.balanced, own._drop_last = False, False, False
        own._opened = own._open(_identity(self.dataset))
        return own

    def _open(self, identity: object = None) -> Opened:
        """`identity` goes into the fingerprint, which only ranks and resumes need."""
        if self._opened:
            return self._opened
        drop_last = self.shuffle if self._drop_last is None else self._drop_last
        order = SimpleNamespace(**vars(self), training=self._training, drop_last=drop_last)
        if isinstance(self.dataset, Images):
            return Opened(Loading(self.dataset, order), nullcontext)
        reader = Reader(self.dataset, self.collate_fn, self.num_workers, self.worker_init_fn)
        return Opened(
            Loading(describe(self.dataset, reader, self.balanced, identity), order), reader.reading
        )


def check_dataset(dataset: object) -> None:
    is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map or isinstance(dataset, torch.utils.data.IterableDataset | str):
        wanted = "an ImageData's `train` or `val`, or have __len__ and __getitem__"
        raise check.wrong_type("dataset", wanted, dataset)


def _identity(dataset: object) -> object:
    fingerprint = getattr(dataset, "fingerprint", None)
    # Anything else may read differently in each process, or be cut short.
    if not isinstance(fingerprint, str | bytes | int | None):
        raise check.wrong_type("dataset.fingerprint", "a str, bytes or an int", fingerprint)
    # A `random_split` that was not seeded is another on each rank.
    if isinstance(dataset, torch.utils.data.Subset):
        return fingerprint, _identity(dataset.dataset), list(map(int, dataset.indices))
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        return fingerprint, list(map(_identity, dataset.datasets))
    return fingerprint


def describe(
    dataset: Any, reader: object, with_classes: bool = False, identity: object = None
) -> SimpleNamespace:
    """What the engine needs to know of a Python data set."""

    def numbers(name: str) -> list[int] | None:
        values = getattr(dataset, name, None)
        if values is None:
            return None
        values = check.items(
            f"dataset.{name}", values.tolist() if hasattr(values, "tolist") else values
        )
        kinds = {
            value: check.whole(f"each of dataset.{name}", +value, 0, 2**32 - 1)
            for value in set(values)
        }
        return [kinds[value] for value in values]

    if with_classes and not hasattr(dataset, "targets"):
        raise ValueError("balanced needs a data set with `targets`, each sample's class")
    digest = hashlib.sha256(repr(identity).encode()).digest()
    return SimpleNamespace(
        length=len(dataset),
        groups=numbers("flag"),
        classes=numbers("targets") if with_classes else None,
        fingerprint=int.from_bytes(digest[:8]),
        reader=reader,
    )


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
