"""A loader that has been opened for some shards: what all kinds of data have in common."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import _native
from .._base.errors import Error
from .._device.device import Device
from .._distributed.group import all_gather_json
from .._distributed.job import warn
from .._state.tracker import Tracker
from .batches import Steps, pinned_on_a_thread
from .digest import are_close
from .probe import Findings
from .workers import Pool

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
    permutes: bool = False


class Place(NamedTuple):
    """Whose batches are wanted."""

    shards: int
    rank: int
    ranks: int

    @property
    def local(self) -> range:
        return range(*_native.even_cut(self.shards, self.ranks, self.rank))


@dataclass(frozen=True, kw_only=True)
class Consumer:
    """Who takes the batches, and in what form."""

    job: _native.Job
    shards: int
    fills: bool = False
    """True if a shard without samples needs a placeholder."""
    device: Device = CPU
    in_order: bool = False
    """True if the shards' parts of each batch must follow the data set's own order."""
    saves: bool = False
    allows_new_data: bool = False
    takes_digests: bool = False

    @property
    def place(self) -> Place:
        return Place(self.shards, self.job.rank, self.job.world_size)


class Source:
    length: int | None = None
    """The steps of an epoch, as far as they are known."""
    has_fixed_length = False
    is_sequential = False
    """True if a batch depends on the epoch's earlier ones. Each shard then has its own objects."""

    draws_order = False
    """True if the user's code makes each epoch's order, maybe from what the data set holds."""

    def __init__(self, order: Order, consumer: Consumer, pool: Pool | None) -> None:
        """Without a `pool`, the native module reads the samples."""
        self.order, self.consumer, self.pool = order, consumer, pool
        self.findings = Findings()

    @property
    def tracker(self) -> Tracker | None:
        return self.pool.reader.shared.tracker if self.pool else None

    def settings(self) -> str:
        """JSON for a run's identity."""
        raise NotImplementedError

    def describe(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in json.loads(self.settings()).items())

    def reading(self, is_watched: bool = False) -> AbstractContextManager[None]:
        """Keeps any workers running."""
        return self.pool.reading(is_watched) if self.pool else nullcontext()

    def batches(self, epoch: int, start: int = 0, last_step: int | None = None) -> Steps:
        """An epoch's, after its first `start`. Call it within `reading`.

        With a `last_step` of the whole run, one that `spans_epochs` goes on into the next ones.
        """
        raise NotImplementedError

    def go_to(self, epoch: int, start: int) -> None:
        """Does what `batches` does before it reads the first sample."""

    def deal(self, epoch: int, step: int, repeats: bool) -> None:
        """The ranks have changed, and `batches` is about to be called for this position.

        It `repeats` if an earlier call has reached that position, or begun its epoch.
        """

    def outdated(self) -> str | None:
        """A warning, if the script has changed the data in a way that cannot be followed."""
        return None

    @property
    def spans_epochs(self) -> bool:
        return self.has_fixed_length and not self.is_sequential

    def state(self) -> dict[str, Any]:
        """What a resume needs beside the position. Every rank must call it, and rank 0's counts."""
        return {}

    def load_state(self, state: dict[str, Any], is_within_epoch: bool) -> None:
        """The next call of `batches` goes on from there."""

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Around batches that are only for a rehearsal."""
        yield

    def differs(self, problem: str, remedy: str = "undo the change") -> None:
        """Refuses a resume on other data, unless that is allowed."""
        if self.consumer.job.is_joining:
            raise ValueError(f"its data is not the others': {problem}")
        if not self.consumer.allows_new_data:
            raise ValueError(
                f"the run cannot be resumed: {problem}\nhint: {remedy}, or pass"
                " allow_new_data=True. The weights will then differ from an uninterrupted run's"
            )
        warn(f"{problem}: the bits will differ from an uninterrupted run's")

    def compare_ranks(self, name: str) -> None:
        """Fails if the ranks read different samples at one index."""
        own = list(self.findings.samples.items())
        first, *others = all_gather_json(self.consumer.job, own)
        for rank, theirs in enumerate(others, 1):
            if (index := first_difference(first, theirs)) is not None:
                raise Error(
                    f"the ranks' {name} differs: sample {index} is another on rank {rank} than on"
                    " rank 0\nhint: seed whatever splits or shuffles it alike on every rank, be"
                    " that torch, NumPy or Python, and sort any list of files"
                )

    def _pinned(self, batches: Steps) -> Steps:
        # A data set without workers draws from this process's generators, so not beside a step.
        is_read_elsewhere = not self.pool or self.pool.count > 0
        if self.consumer.device.has_streams and is_read_elsewhere:
            takes_digests = self.consumer.takes_digests and self.order.training
            return pinned_on_a_thread(batches, self.consumer.device, takes_digests)
        return batches

    @property
    def _steps_ahead(self) -> int:
        """Enough to keep the workers busy."""
        workers = self.pool.count if self.pool else 0
        return max(self.order.prefetch, workers) if workers else 0


def first_difference(first: list[Any], second: list[Any]) -> int | None:
    """Of two lists of indices with their samples' digests."""
    theirs = dict(second)
    unlike = (at for at, own in first if at in theirs and not are_close(own, theirs[at]))
    return next(unlike, None)
