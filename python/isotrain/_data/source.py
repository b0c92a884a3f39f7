"""A data set with its order: what the native loader needs, and the batches that come of it."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.utils.data

from .._base import checks as check
from .._device.device import Device
from .._native import Images, Loading
from .batches import ImageBatch, ShardBatch, ShardedBatch, Steps, pinned_on_a_thread
from .workers import Reader, Request

CPU = Device(torch.device("cpu"))


@dataclass(frozen=True, kw_only=True)
class Order:
    """A loader's options, as the native module reads them."""

    batch_size: int
    seed: int
    training: bool
    shuffle: bool
    drop_last: bool
    balanced: bool = False
    num_workers: int = 0
    prefetch: int = 0


@dataclass(frozen=True, kw_only=True)
class DatasetInfo:
    """What the native module needs to know of a Python data set."""

    length: int
    groups: list[int] | None
    classes: list[int] | None = None
    fingerprint: int = 0


class Place(NamedTuple):
    """Whose batches are wanted."""

    shards: int
    rank: int
    ranks: int


class Source:
    """Gives the batches of any steps. `reader` reads a Python data set; `Images` need none."""

    def __init__(self, data: Images | DatasetInfo, order: Order, reader: Reader | None) -> None:
        self.loading, self._reader = Loading(data, order), reader

    def reading(self) -> AbstractContextManager[None]:
        """Keeps any workers running."""
        return self._reader.reading() if self._reader else nullcontext()

    def batches(
        self, place: Place, steps: tuple[int, int], fills: bool = False, device: Device = CPU
    ) -> Steps:
        """With `fills`, a shard without samples gets a placeholder. Call it within `reading`."""
        batches = self._read(place, steps, fills, as_bytes=not device.is_cpu)
        # A data set without workers draws from this process's generators, so not beside a step.
        is_read_elsewhere = not self._reader or self._reader.count > 0
        if device.has_streams and is_read_elsewhere:
            return pinned_on_a_thread(batches, device)
        return batches

    def _read(self, place: Place, steps: tuple[int, int], fills: bool, as_bytes: bool) -> Steps:
        reader, batches = self._reader, self.loading.batches(place, steps, fills, as_bytes)
        try:
            for parts, upcoming, unreadable in iter(batches.next, None):
                shards: list[ShardBatch]
                if reader:
                    for request in upcoming:
                        reader.expect(Request(*request))
                    shards = [
                        ShardBatch(shard, indices, reader.read(Request(*request)))
                        for shard, indices, request in parts
                    ]
                else:
                    shards = [ImageBatch(shard, indices, *data) for shard, indices, data in parts]
                yield ShardedBatch(shards, unreadable)
        finally:
            batches.close()


def check_dataset(dataset: object) -> None:
    is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map or isinstance(dataset, torch.utils.data.IterableDataset | str):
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


def numbers_of(dataset: Any, name: str) -> list[int] | None:
    """An attribute with a number for each sample, such as `flag`."""
    values = getattr(dataset, name, None)
    if values is None:
        return None
    values = check.items(
        f"dataset.{name}", values.tolist() if hasattr(values, "tolist") else values
    )
    checked = {
        value: check.whole(f"each of dataset.{name}", +value, 0, 2**32 - 1) for value in set(values)
    }
    return [checked[value] for value in values]
