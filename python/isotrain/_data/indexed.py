"""Data sets whose samples are read by index, in one of the engine's orders."""

import hashlib
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.utils.data

from .._base import checks as check
from .._distributed.job import warn
from .._native import Images, Loading
from .._state.reach import IN_FUNCTION
from .batches import ImageBatch, ShardBatch, ShardedBatch, Steps, marked_short
from .probe import Findings
from .reader import Reader
from .reading import Request
from .replay import replay
from .source import Consumer, Order, Source
from .streams import samples_in
from .workers import Pool, Ticket


@dataclass(frozen=True, kw_only=True)
class DatasetInfo:
    """What the native module needs to know of a Python data set."""

    length: int
    groups: list[int] | None
    classes: list[int] | None = None
    fingerprint: int = 0


class Wanted(NamedTuple):
    """A shard's part of a step. Without `indices`, it is a placeholder."""

    indices: list[int]
    request: Request
    is_short: bool


Requests = Generator[list[Wanted], None, None]


class IndexedSource(Source):
    """Has a pool read the batches that a subclass asks for."""

    pool: Pool
    counts_samples = False
    """True if one index gives a whole batch."""

    def probe(self, is_watched: bool, indices: list[Any] | None = None) -> Findings:
        what, training = "a few samples, to check them", self.order.training
        findings: Findings = self.pool.once(
            Reader.probe, training, indices, what=what, is_watched=is_watched
        )
        return findings

    def take_findings(self, findings: Findings, stateful: bool | None, is_new: bool) -> None:
        self.findings = findings
        shared = [name for name in findings.state if IN_FUNCTION in name]
        self.is_sequential = (
            bool(findings.state) and not findings.is_repeatable if stateful is None else stateful
        )
        if not self.is_sequential:
            self.pool.reader.shared.tracker.caches = set(findings.writes)
        if is_new and stateful is None:
            _warn_of(findings, shared)

    def _requests(self, epoch: int, start: int, last_step: int | None) -> Requests:
        raise NotImplementedError

    def batches(self, epoch: int, start: int = 0, last_step: int | None = None) -> Steps:
        if self.is_sequential:
            for shard in self.consumer.place.local:
                what = "a copy of the data set"
                self.pool.take(self.pool.ask(Reader.make_copy, shard, what=what, lane=shard))
            if start:
                with closing(self._requests(epoch, 0, None)) as requests:
                    earlier = itertools.islice(requests, start)
                    replay(self.consumer.job, self._read(earlier, Reader.pass_over), start)
        return self._pinned(self._read_all(self._requests(epoch, start, last_step)))

    def _read_all(self, requests: Requests) -> Steps:
        with closing(requests):
            yield from self._read(requests, Reader.read)

    def _read(self, requests: Iterator[list[Wanted]], method: Any) -> Iterator[ShardedBatch]:
        asked: deque[list[tuple[Wanted, Ticket]]] = deque()
        while True:
            for step in itertools.islice(requests, self._steps_ahead + 1 - len(asked)):
                asked.append([(wanted, self._ask(method, wanted.request)) for wanted in step])
            if not asked:
                return
            yield ShardedBatch([self._take(*pair) for pair in asked.popleft()])

    def _ask(self, method: Any, request: Request) -> Ticket:
        lane = request.shard if self.is_sequential else None
        return self.pool.ask(method, request, what=request, lane=lane)

    def _take(self, wanted: Wanted, ticket: Ticket) -> ShardBatch:
        data = self.pool.take(ticket)
        indices = wanted.indices * (samples_in(data) if self.counts_samples else 1)
        return ShardBatch(wanted.request.shard, indices, data, is_short=wanted.is_short)


def _warn_of(findings: Findings, shared: list[str]) -> None:
    if findings.state and findings.is_repeatable:
        warn(
            f"`{findings.state[0]}` changes with every read, and no checkpoint has it\n"
            "hint: if samples come to depend on it, give the loader stateful=True; if they never"
            " do, stateful=False"
        )
    elif shared:
        warn(
            f"samples depend on `{shared[0]}`, which changes with every read and which the shards"
            " of a process share, so the result depends on the ranks and workers\n"
            "hint: keep it in an attribute of the data set or of a transform"
        )
    elif not findings.state and not findings.is_repeatable:
        warn(
            "the data set or the collator gives another result for the same sample and seeds, so no"
            " two runs need give the same weights\nhint: it may draw from a generator that it makes"
            " without a seed, or depend on the worker or the time. sample_info().seed is a seed"
        )


def _steps_of(loading: Loading, epoch: int, start: int, last_step: int | None) -> tuple[int, int]:
    first, end = loading.steps_of_epoch(epoch)
    return min(first + start, end), end if last_step is None else last_step


def _is_short(step: int, loading: Loading, order: Order, samples: int) -> bool:
    is_last = (step + 1) % loading.steps_per_epoch == 0
    return is_last and not order.drop_last and 0 < samples % order.batch_size < samples


class OrderedSource(IndexedSource):
    has_fixed_length = True

    def __init__(self, info: DatasetInfo, order: Order, consumer: Consumer, pool: Pool) -> None:
        super().__init__(order, consumer, pool)
        self.loading, self.samples = Loading(info, order), info.length
        self.length = self.loading.steps_per_epoch

    def settings(self) -> str:
        return self.loading.settings()

    def describe(self) -> str:
        return self.loading.describe()

    def outdated(self) -> str | None:
        if (samples := len(self.pool.reader.parts.dataset)) == self.samples:
            return None
        return (
            f"the data set now has {samples} samples, and the run keeps to its first {self.samples}"
            "\nhint: a sampler may give each epoch a length of its own"
        )

    def _requests(self, epoch: int, start: int, last_step: int | None) -> Requests:
        steps = _steps_of(self.loading, epoch, start, last_step if self.spans_epochs else None)
        batches = self.loading.batches(self.consumer.place, steps, self.consumer.fills)
        try:
            for step, (parts, _) in enumerate(iter(batches.next, None), steps[0]):
                is_short = _is_short(step, self.loading, self.order, self.samples)
                yield [
                    Wanted(indices, Request(*request), is_short) for _, indices, request in parts
                ]
        finally:
            batches.close()


class ImageSource(Source):
    has_fixed_length = True

    def __init__(self, images: Images, order: Order, consumer: Consumer) -> None:
        super().__init__(order, consumer, None)
        self.loading, self._samples = Loading(images, order), len(images)
        self.length = self.loading.steps_per_epoch

    def settings(self) -> str:
        return self.loading.settings()

    def describe(self) -> str:
        return self.loading.describe()

    def batches(self, epoch: int, start: int = 0, last_step: int | None = None) -> Steps:
        return self._pinned(self._read(_steps_of(self.loading, epoch, start, last_step)))

    def _read(self, steps: tuple[int, int]) -> Steps:
        consumer = self.consumer
        batches = self.loading.batches(
            consumer.place, steps, consumer.fills, not consumer.device.is_cpu
        )
        try:
            for step, (parts, unreadable) in enumerate(iter(batches.next, None), steps[0]):
                shards: list[ShardBatch] = [ImageBatch(at, own, *data) for at, own, data in parts]
                batch = ShardedBatch(shards, unreadable)
                is_short = _is_short(step, self.loading, self.order, self._samples)
                yield marked_short(batch) if is_short else batch
        finally:
            batches.close()


def is_indexed(dataset: object) -> bool:
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset | str)
    return hasattr(dataset, "__getitem__") and not is_stream


def check_dataset(dataset: object) -> None:
    if not is_indexed(dataset) or not hasattr(dataset, "__len__"):
        wanted = "an ImageData's `train` or `val`, or have __len__ and __getitem__"
        raise check.wrong_type("dataset", wanted, dataset)


def _contents(dataset: object) -> object:
    fingerprint = getattr(dataset, "fingerprint", None)
    # Anything else may read differently in each process, or be cut short.
    if not isinstance(fingerprint, str | bytes | int | None):
        raise check.wrong_type("dataset.fingerprint", "a str, bytes or an int", fingerprint)
    # A `random_split` that was not seeded is another on each rank.
    if isinstance(dataset, torch.utils.data.Subset):
        return fingerprint, _contents(dataset.dataset), list(map(int, dataset.indices))
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        return fingerprint, list(map(_contents, dataset.datasets))
    return fingerprint


def fingerprint_of(dataset: object) -> int:
    """By this, ranks and resumes compare a Python data set. Stored runs hold it."""
    return int.from_bytes(hashlib.sha256(repr(_contents(dataset)).encode()).digest()[:8], "big")


def groups_of(dataset: Any) -> list[int] | None:
    """mmcv's `flag`. An attribute of that name that is no array means something else."""
    flag = getattr(dataset, "flag", None)
    is_array = isinstance(flag, list | tuple | range) or getattr(flag, "ndim", 0) > 0
    return numbers_of(dataset, "flag") if is_array else None


def numbers_of(dataset: Any, name: str) -> list[int]:
    """An attribute with a number for each sample."""
    values = getattr(dataset, name)
    values = check.items(
        f"dataset.{name}", values.tolist() if hasattr(values, "tolist") else values
    )
    checked = {
        value: check.whole(f"each of dataset.{name}", +value, 0, 2**32 - 1) for value in set(values)
    }
    return [checked[value] for value in values]
