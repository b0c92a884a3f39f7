"""The engine's loader, on isotrain's images, on any data set of torch's kinds, or on streams."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import closing
from typing import Any

import torch.utils.data

from .._base import checks as check
from .._base.upstream import is_upstreams
from .._distributed.job import job
from .._native import Images, Job, Trial
from .batches import ShardedBatch
from .collate import collate
from .indexed import (
    DatasetInfo,
    ImageSource,
    IndexedSource,
    OrderedSource,
    fingerprint_of,
    groups_of,
    is_indexed,
    numbers_of,
)
from .probe import Findings
from .reader import Reader
from .reading import Parts
from .sampled import SampledSource, Sampling
from .source import CPU, Consumer, Order, Source
from .streamed import StreamedSource
from .workers import Pool

# A list of more indices would take over a gigabyte, on every rank and for every epoch.
MOST_LISTED = 1 << 27


class DataLoader:
    """Loads batches whose samples and augmentation follow from the seed and the position alone.

    The batches do not depend on the ranks or the workers. Validation sees each sample once, in
    order, whatever `shuffle`, `drop_last` and `balanced` say.

    Iterating gives this rank's part of each batch, and moves on to the next epoch. That counts as
    training if it shuffles. A short batch may have no part for the last ranks.

    Args:
        dataset: An `ImageData`'s `train` or `val`, an object with `__len__` and `__getitem__`, a
            `Stream` or an `IterableDataset`. If it has a `flag` array with each sample's group, a
            shard's batch never mixes the groups.
        batch_size: The samples of all shards together, unlike that of torch's loader. It is
            required, unless there is a `batch_sampler`.
        shuffle: Whether each epoch has an order of its own. By default it has, except for an
            `ImageData`'s `val`. Samplers and streams decide their own order.
        seed: Decides the order and the augmentation. By default, training follows
            `torch.manual_seed`, but takes 0 if the runner has a `seed`, as plain iteration does.
        num_workers: Threads for an `ImageData` (default 1), and otherwise processes (default 0).
        collate_fn: Joins a list of one shard's samples into a batch. By default, `collate`.
        drop_last: Leaves out an epoch's short last batch. By default it is as `shuffle`, so it
            is on for a `sampler` or a stream too, but it is off with a `batch_sampler`.
        balanced: Draws every class of the data set's `targets` equally often.
        sampler: One of torch's, whose batches are cut into the shards. If it has a `rank`, or is
            a function of `(shard, shards)`, each shard gets a sampler of its own.
        batch_sampler: Like `sampler`, but it gives whole batches, in place of `batch_size`.
        stateful: Whether samples depend on earlier ones, as with a mosaic's cache. By default
            that is found out by reading a few.
        timeout: The seconds that a batch may take. By default, 0.8 of the job's timeout.
        prefetch: How many steps' batches are read ahead.
        worker_init_fn: Called with a worker's number as it starts, as in torch.
        pin_memory: Ignored, since the engine decides that for itself.
        persistent_workers: Ignored, since the engine decides that for itself.

    Examples:
        >>> loader = isotrain.DataLoader(list(range(5)), batch_size=2, shuffle=False)
        >>> list(loader)
        [tensor([0, 1]), tensor([2, 3]), tensor([4])]
        >>> len(isotrain.DataLoader(list(range(5)), batch_size=2))  # shuffles, and drops the last
        2
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool | None = None,
        balanced: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        stateful: bool | None = None,
        timeout: float | None = None,
        prefetch: int = 2,
        worker_init_fn: Callable[[int], object] | None = None,
        pin_memory: bool = True,
        persistent_workers: bool = True,
    ) -> None:
        is_native, has_sampler = isinstance(dataset, Images), not sampler is batch_sampler is None
        if is_native and (collate_fn or worker_init_fn or has_sampler):
            raise ValueError(
                "collate_fn, worker_init_fn and samplers are not for an ImageData's images"
            )
        self._is_stream = not is_native and _is_stream(dataset, has_sampler)
        _check_order(self._is_stream, sampler, batch_sampler, bool(shuffle or balanced))
        if batch_sampler is not None and batch_size is not None:
            raise ValueError("give either batch_size or batch_sampler")
        self._parts = Parts(dataset, check.function("collate_fn", collate_fn) or collate)
        self.batch_size = 1 if batch_sampler is not None else check.whole("batch_size", batch_size)
        self.sampler, self.batch_sampler = sampler, batch_sampler
        usual = not (is_native and dataset.is_val)
        self.shuffle = usual if shuffle is None else check.instance("shuffle", shuffle, bool)
        self._seed = check.optional(check.whole, "seed", seed, 0, 2**64 - 1)
        workers = int(is_native) if num_workers is None else num_workers
        self.num_workers = check.whole("num_workers", workers, 0, 256)
        if (trial := Trial.current()) and trial.changes_workers:
            self.num_workers = 0 if self.num_workers else 2
        self.balanced = check.instance("balanced", balanced, bool)
        self.stateful = check.optional(check.instance, "stateful", stateful, bool)
        self.timeout = check.optional(check.number, "timeout", timeout)
        self.prefetch = check.whole("prefetch", prefetch, 0, 1024)
        self.worker_init_fn = check.function("worker_init_fn", worker_init_fn)
        self.epoch = 0
        self._drop_last: bool | None = check.optional(check.instance, "drop_last", drop_last, bool)
        # The number that `build_dataloader` has sized the batch for.
        self._shards: int | None = None
        # For one that stands for torch's: its batches are one shard's, and may be single items.
        self._is_per_shard = self._is_batched = False
        self._training = self.shuffle
        self._source: Source | None = None
        # Shared with its copies: what was found for training or validation, and on which objects.
        self._findings: dict[bool, tuple[Parts, Findings]] = {}

    @property
    def dataset(self) -> Any:
        """The data set that it reads. It can be set."""
        return self._parts.dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._parts.dataset = dataset

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """The function that joins samples into a batch. It can be set."""
        return self._parts.collate_fn

    @collate_fn.setter
    def collate_fn(self, collate_fn: Callable[[Any], Any]) -> None:
        self._parts.collate_fn = collate_fn

    @property
    def seed(self) -> int:
        """The seed of the order and the augmentation, or 0 if it was given none. It can be set.

        Without one of its own, the loader trains in an order that follows `torch.manual_seed`.
        """
        return self._seed or 0

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    def __len__(self) -> int:
        # A length needs the ranks only if they decide the size of a batch.
        counts_ranks = self.sampler is not None or self.batch_sampler is not None
        ranks = job() if counts_ranks and not self._source else Job.single()
        source = self._source or self._make(Consumer(job=ranks, shards=ranks.default_shards))
        length = source.length
        if length is None:
            raise TypeError("the loader has no length, since its stream or its sampler has none")
        return length

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next iteration, from 0."""
        self.epoch = check.whole("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Any]:
        source = self._open(Consumer(job=job(), shards=job().world_size), is_compared=False)
        for step in self._next_epoch(source):
            for batch in step._shards:
                yield batch.on_device(CPU)

    def _next_epoch(self, source: Source) -> Iterator[ShardedBatch]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        with source.reading(), closing(source.batches(epoch)) as batches:
            for step in batches:
                step._unreadable.warn()
                yield step

    def _for(
        self,
        training: bool,
        consumer: Consumer,
        seed: int = 0,
        *,
        is_run: bool = False,
        lists: bool = False,
    ) -> "DataLoader":
        """An open copy for one use, which later changes leave alone.

        `seed` counts unless it has its own. It `lists` any number of indices for a stored run.
        """
        own = copy.copy(self)
        own._training, own._parts = training, dataclasses.replace(self._parts)
        own._seed = seed if self._seed is None and training else self._seed
        if not training:
            own.shuffle, own.balanced, own._drop_last = False, False, False
        if is_run:
            own._findings = {}
        own._source = own._open(consumer, True, is_run, lists)
        return own

    @property
    def _opened(self) -> Source:
        """That of a copy from `_for`."""
        assert self._source
        return self._source

    def _open(
        self, consumer: Consumer, is_compared: bool, is_watched: bool = False, lists: bool = False
    ) -> Source:
        source = self._make(consumer, fingerprint_of(self.dataset) if is_compared else 0, lists)
        if isinstance(source, IndexedSource):
            parts, findings = self._findings.get(self._training, (None, Findings()))
            is_new = (
                not parts
                or parts.dataset is not self.dataset
                or parts.collate_fn is not self.collate_fn
            )
            if is_new:
                findings = source.probe(is_watched)
                self._findings[self._training] = dataclasses.replace(self._parts), findings
            source.take_findings(findings, self.stateful, is_new)
            source.counts_samples = self._is_batched
        return source

    def _make(self, consumer: Consumer, fingerprint: int = 0, lists: bool = False) -> Source:
        """Only ranks and resumes need the `fingerprint`."""
        dataset, has_batch_sampler = self.dataset, self.batch_sampler is not None
        is_ordered = not (self._is_stream or has_batch_sampler or self.sampler is not None)
        order = Order(
            batch_size=self.batch_size * (consumer.shards if self._is_per_shard else 1),
            seed=self.seed,
            training=self._training,
            shuffle=self.shuffle,
            drop_last=self._drops_last(),
            balanced=self.balanced,
            num_workers=self.num_workers,
            prefetch=self.prefetch,
            permutes=is_ordered and not lists and len(dataset) > MOST_LISTED,
        )
        if any(map(is_upstreams, type(dataset).__mro__)):
            # Its pipeline may go by `get_dist_info`, as a multi-scale `ResizeOCR` does.
            self._parts.shards = consumer.shards
        if isinstance(dataset, Images):
            return ImageSource(dataset, order, consumer)
        if self._is_stream:
            reader = Reader(self._parts, self.worker_init_fn)
            pool = Pool(reader, self.num_workers, None, self.timeout)
            return StreamedSource(order, consumer, pool, self._is_batched)
        pool = Pool(Reader(self._parts), self.num_workers, self.worker_init_fn, self.timeout)
        if not is_ordered:
            sampling = Sampling(
                sampler=self.batch_sampler if has_batch_sampler else self.sampler,
                gives_batches=has_batch_sampler,
                is_per_shard=self._is_per_shard,
            )
            return SampledSource(sampling, order, consumer, pool)
        if self.balanced and not hasattr(dataset, "targets"):
            raise ValueError("balanced needs a data set with `targets`, each sample's class")
        info = DatasetInfo(
            length=len(dataset),
            groups=None if self._is_per_shard else groups_of(dataset),
            classes=numbers_of(dataset, "targets") if self.balanced else None,
            fingerprint=fingerprint,
        )
        return OrderedSource(info, order, consumer, pool)

    def _drops_last(self) -> bool:
        if self._drop_last is not None:
            return self._drop_last
        return bool(self.shuffle) and self.batch_sampler is None


def _is_stream(dataset: object, has_sampler: bool) -> bool:
    if is_indexed(dataset) and (has_sampler or isinstance(dataset, Sized)):
        return False
    # A generator would be used up after one epoch, and shared by the shards.
    is_reusable = isinstance(dataset, Iterable) and not isinstance(
        dataset, Iterator | str | bytes | set
    )
    is_loader = isinstance(dataset, DataLoader | torch.utils.data.DataLoader)
    if isinstance(dataset, torch.utils.data.IterableDataset) or (is_reusable and not is_loader):
        return True
    wanted = (
        "an ImageData's `train` or `val`, or have __len__ and __getitem__,"
        " or be an IterableDataset or an isotrain.Stream"
    )
    raise check.wrong_type("dataset", wanted, dataset)


def _check_order(is_stream: bool, sampler: object, batch_sampler: object, shuffles: bool) -> None:
    given = [own for own in (sampler, batch_sampler) if own is not None]
    if is_stream and (given or shuffles):
        raise ValueError(
            "a stream has its own order: shuffle, balanced and samplers are not for it"
        )
    if len(given) + shuffles > 1:
        raise ValueError("give only one of shuffle or balanced, sampler, and batch_sampler")
    for own in given:
        if not isinstance(own, Iterable) and not callable(own):
            raise check.wrong_type("a sampler", "iterable, or a function of (shard, shards)", own)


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
    """Makes a `DataLoader` from mmcv's arguments, which give the size of one shard's batch.

    Args:
        dataset: Any data set that `DataLoader` takes.
        samples_per_gpu: The samples of one shard. The batch size is this times `shards`.
        workers_per_gpu: The loader's `num_workers`, on each rank.
        num_gpus: The default of `shards` without `dist`.
        dist: Whether `shards` defaults to the number of ranks, or else to `num_gpus`.
        shuffle: Whether each epoch has an order of its own.
        seed: Decides the order and the augmentation, as `DataLoader`'s does.
        shards: The number of shards. A `Runner` that is given none takes it from this loader.
        **options: Other keywords of `DataLoader`.

    Examples:
        >>> isotrain.build_dataloader(list(range(16)), samples_per_gpu=2, shards=4).batch_size
        8
    """
    if shards is None:
        shards = job().default_shards if dist else check.whole("num_gpus", num_gpus)
    batch_size = check.whole("samples_per_gpu", samples_per_gpu) * check.whole("shards", shards)
    workers = check.whole("workers_per_gpu", workers_per_gpu, 0, 256)
    loader = DataLoader(
        dataset, batch_size, shuffle=shuffle, seed=seed, num_workers=workers, **options
    )
    loader._shards = shards
    return loader
