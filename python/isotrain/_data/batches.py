"""A step's batches on this rank, from the loader to the model's device."""

import queue
import threading
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._base.nested import move_to
from .._device.device import Device
from .._native import Unreadable
from .hashing import PendingDigest, digest_of
from .scatter import Cut, opened

# How long the end of a pass waits for the thread that pins, which may be held up by a stuck worker.
PATIENCE_SECONDS = 1
_ALL_READABLE = Unreadable()


@dataclass(frozen=True)
class ShardBatch:
    """One shard's part of a step. Without `indices`, its `data` is empty or a placeholder."""

    shard: int
    indices: list[int]
    data: Any
    is_short: bool = field(default=False, kw_only=True)
    """True if it is of an epoch's last batch, which has fewer samples than the others."""
    stream_state: bytes | None = field(default=None, kw_only=True)
    digest: PendingDigest | None = field(default=None, kw_only=True)
    """Of its data as the loader gave it, in a run with fingerprints."""

    def with_digest(self, device: Device) -> "ShardBatch":
        if self.digest or not self.indices:
            return self
        return replace(self, digest=digest_of(self.data, device))

    def on_device(self, device: Device) -> Any:
        """What the model gets."""
        return opened(device.pin(self.data), device.torch)

    def emptied(self, dim: int) -> "ShardBatch":
        """Slices the one-sample placeholder down to an empty batch."""
        return replace(self, data=Cut(2, 1, dim).apply(self.data))


@dataclass(frozen=True)
class ImageBatch(ShardBatch):
    """A batch of an `ImageData`. Its `data` is a dict of fields."""

    normalize: tuple[list[float], list[float]] | None
    """The mean and the deviation, if the images are bytes for the device to normalise."""

    def on_device(self, device: Device) -> Any:
        fields = self.data if device.is_cpu else super().on_device(device)
        if self.normalize:
            constants = device.pin(torch.tensor(self.normalize, dtype=torch.float32, device="cpu"))
            mean, deviation = move_to(constants, device.torch)[:, :, None, None]
            pixels: Tensor = fields["images"].permute(0, 3, 1, 2).contiguous().float()
            fields["images"] = pixels.div_(255.0).sub_(mean).div_(deviation)
        return dict(fields) if "indices" in fields else (fields["images"], fields["labels"])

    def emptied(self, dim: int) -> "ShardBatch":
        return replace(self, data={name: values[:0] for name, values in self.data.items()})


class ShardedBatch:
    """This rank's shards of one batch, as `Run.batches` and `DataParallel.batches` yield them.

    Give it to `train_step` or `val_step`, which call your step function with each shard's batch.
    It cannot be indexed or unpacked, so whatever looks into a batch belongs in that function.

    Args:
        _shards: Each shard's data, which the engine supplies.
        _unreadable: The engine's record of the samples that could not be read.
    """

    def __init__(self, _shards: list[ShardBatch], _unreadable: Unreadable = _ALL_READABLE) -> None:
        self._shards, self._unreadable = _shards, _unreadable

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a ShardedBatch holds the batches of several shards\n"
            "hint: give it to train_step, and take each one's apart in the step function"
        )

    def __getitem__(self, _: object) -> NoReturn:
        self.__iter__()


Steps = Generator[ShardedBatch, None, None]


def marked_short(step: ShardedBatch) -> ShardedBatch:
    return ShardedBatch([replace(part, is_short=True) for part in step._shards], step._unreadable)


def pinned_on_a_thread(steps: Steps, device: Device, takes_digests: bool) -> Steps:
    """Reads, pins and hashes the next step's batches while the caller works on this one's."""
    ready: queue.SimpleQueue[ShardedBatch | BaseException | None] = queue.SimpleQueue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def pin_steps() -> None:
        try:
            device.make_current()
            with closing(steps):
                for step in steps:
                    shards = [replace(part, data=device.pin(part.data)) for part in step._shards]
                    if takes_digests:
                        shards = [part.with_digest(device) for part in shards]
                    ready.put(ShardedBatch(shards, step._unreadable))
                    if not wanted.get():
                        break
            ready.put(None)
        except BaseException as error:  # noqa: BLE001
            ready.put(error)

    thread = threading.Thread(target=pin_steps, name="isotrain-pin", daemon=True)
    thread.start()
    try:
        while (step := ready.get()) is not None:
            if isinstance(step, BaseException):
                raise step
            wanted.put(True)
            yield step
    finally:
        wanted.put(False)
        thread.join(PATIENCE_SECONDS)
