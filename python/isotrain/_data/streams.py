"""Data without indices: each shard reads a stream of its own. This part runs in any process."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
import torch.utils.data

from .. import _native
from .._base import checks as check
from .._base import packing
from .._base.context import (
    FOR_DATA_SET,
    Generators,
    Now,
    SampleInfo,
    seed_for,
    seed_globals,
    unrelated_seed,
)
from .._base.errors import Error, add_note
from .._base.patching import patched
from .._distributed.link import has_torch_group
from .._state.cells import GeneratorCell
from .._state.reach import IN_FUNCTION, copied
from .._state.tracker import Tracker
from .digest import Digest, digest
from .reading import Parts, aligned, reseed
from .scatter import Cut
from .worker_info import as_worker, asked_fields
from .worker_start import set_by_number

_ALONE = {"RANK": "0", "WORLD_SIZE": "1"}
FIRST_SAMPLES, COMPARED = 8, 4096


class Stream(torch.utils.data.IterableDataset[Any]):
    """A data set for a `DataLoader`, in which each shard reads its own stream of samples.

    If a stream has `state_dict` and `load_state_dict`, a resume uses them. Otherwise it reads the
    epoch again up to its position.

    Args:
        function: Called as `function(shard, shards, epoch)`, it returns an iterable of that
            shard's samples. It is often a generator function.

    Examples:
        >>> def numbers(shard, shards, epoch):
        ...     yield from range(shard, 4, shards)
        >>> list(isotrain.DataLoader(isotrain.Stream(numbers), batch_size=2))
        [tensor([0, 1]), tensor([2, 3])]
    """

    def __init__(self, function: Callable[[int, int, int], Iterable[Any]]) -> None:
        if not callable(function):
            raise check.wrong_type("function", "a function of shard, shards and epoch", function)
        self.function = function

    def __iter__(self) -> Iterator[Any]:
        return iter(self.function(0, 1, 0))


def is_hugging_faces(dataset: object) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(dataset).__mro__)


class StreamPlan(NamedTuple):
    shard: int
    shards: int
    epoch: int
    seed: int
    training: bool
    batch_size: int | None
    """That of all shards together. With `None`, each item is one shard's batch."""
    in_order: bool
    """True if even a stream that could divide itself is to be dealt."""
    keeps_state: bool


class Piece(NamedTuple):
    """A shard's part of a step. Once the stream has ended, it has no samples."""

    data: Any
    indices: range
    is_whole: bool
    state: bytes | None
    """What `ShardStream` needs to go on after it, if the stream can say."""
    start: Digest | None
    """With the first piece of a stream that all shards read, its first samples."""
    warnings: list[str]


class ShardStream:
    """One epoch of one shard. It has global generators of its own, and its own copy of objects."""

    def __init__(
        self,
        parts: Parts,
        plan: StreamPlan,
        state: bytes | None,
        worker_init_fn: Callable[[int], object] | None,
    ) -> None:
        self._original, self._plan, self._worker_init_fn = parts, plan, worker_init_fn
        self._first: Digest | None = None
        self._warnings: list[str] = []
        self._batches = self._samples = 0
        self._placeholder: list[Any] = []
        self._has_ended = self._splits_by_worker = False
        # What `worker_init_fn` has set by the worker's number, until the stream asks how many.
        self._set_by_number: str | None = None
        saved = packing.loads(state) if state else {}
        is_dealt = plan.in_order and not isinstance(parts.dataset, Stream)
        self._start(saved.get("is_dealt", is_dealt))
        if saved:
            self._batches, self._samples = saved["batches"], saved["samples"]
        with self._own_turn():
            self._open(saved)
            if saved:
                self._generators.set_states(saved["generators"])
                self._generators.restore()

    def _start(self, is_dealt: bool) -> None:
        """If it `is_dealt`, all shards read the same stream, and each keeps its part of a batch."""
        plan, parts = self._plan, self._original
        is_shared = isinstance(parts.dataset, Stream)
        if is_shared:
            self._parts = Parts(parts.dataset, copied(parts.collate_fn))
        else:
            self._parts = copied(parts)
        self._tracker, self._is_dealt = Tracker({"": self._parts}), is_dealt
        self._seed = seed_for("stream", plan.seed, plan.epoch, None if is_dealt else plan.shard)
        seed_globals(self._seed)
        self._splits_itself = is_shared or is_hugging_faces(parts.dataset)
        if plan.epoch:
            # Each epoch has a new copy, whose generators would repeat the last one's draws.
            reseed(self._tracker.generators.values(), seed_for("stream", plan.seed, plan.epoch))
        if self._worker_init_fn:
            self._start_as_worker(self._worker_init_fn)
        self._generators = Generators()
        self._shared_orders = self._orders() if is_shared else {}

    def _start_as_worker(self, start: Callable[[int], object]) -> None:
        plan, tracker = self._plan, self._tracker
        is_alone = self._splits_itself or self._is_dealt
        number, workers = (0, 1) if is_alone else (plan.shard, plan.shards)
        place = number, workers, self._seed % 2**63
        with _as_the_only_rank():
            # First, so that the real call has the last word on the script's globals.
            is_checked = not (self._splits_itself or plan.epoch)
            by_number = set_by_number(self._original, start) if is_checked else None
            with as_worker(place, self._parts.dataset):
                start(number)
                knows_workers = "num_workers" in asked_fields()
        changed = tracker.look(by_script=True)
        self._splits_by_worker = knows_workers and bool(changed)
        self._set_by_number = None if knows_workers else by_number

    def _orders(self) -> dict[str, list[int]]:
        """Of the lists and arrays that a `Stream`'s function can reach, the first items."""
        return {
            path: list(map(id, own[:COMPARED]))
            if isinstance(own, list)
            else own[:COMPARED].tolist()
            for path, own in self._tracker.objects.items()
            if path.startswith("dataset.")
            if isinstance(own, list) or (isinstance(own, np.ndarray) and own.ndim == 1)
        }

    def _name_shuffled_lists(self) -> None:
        before, self._shared_orders = self._shared_orders, {}
        for path, now in self._orders().items() if before else []:
            old = before.get(path, now)
            if len(old) == len(now) and repr(old) != repr(now):
                self._warnings.append(
                    f"the stream changes `{path}`, which the shards of a process share, so the data"
                    " depends on the ranks and workers\nhint: shuffle a copy of it"
                )

    def _open(self, saved: dict[str, Any]) -> None:
        dataset, plan = self._parts.dataset, self._plan
        reseed(self._private_generators(), self._seed)
        if isinstance(dataset, Stream):
            dataset = dataset.function(plan.shard, plan.shards, plan.epoch)
            if not isinstance(dataset, Iterable):
                raise check.wrong_type("what a Stream's function returns", "iterable", dataset)
        else:
            if is_hugging_faces(dataset) and plan.shards > 1 and not self._is_dealt:
                from datasets.distributed import split_dataset_by_node

                dataset = split_dataset_by_node(dataset, plan.shard, plan.shards)
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(plan.epoch)
        self._stateful = dataset if _has_state(dataset) else None
        if saved and self._stateful is not None:
            dataset.load_state_dict(saved["stream"])
        self._items = iter(dataset)
        if self._stateful is None and _has_state(self._items):
            self._stateful = self._items
            if saved:
                self._stateful.load_state_dict(saved["stream"])

    def _private_generators(self) -> list[GeneratorCell]:
        """Those of transforms. The data set's own may shuffle what all shards then divide."""
        owners = tuple(
            f"{path}{next_character}"
            for path, value in self._tracker.objects.items()
            if callable(value) and path != "dataset"
            for next_character in ".["
        )
        found = self._tracker.generators.items()
        return [cell for path, cell in found if path.startswith(owners) or IN_FUNCTION in path]

    @contextmanager
    def _own_turn(self) -> Iterator[None]:
        """A data set that divides itself finds that the shards are the workers of one process."""
        plan = self._plan
        is_worker = not (self._splits_itself or self._is_dealt)
        place = (plan.shard, plan.shards, self._seed % 2**63) if is_worker else None
        if plan.in_order and self._is_dealt and not self._splits_itself:
            place = 0, 1, self._seed % 2**63
        self._generators.restore()
        Now.sample = SampleInfo(
            index=self._samples,
            epoch=plan.epoch,
            shard=plan.shard,
            training=plan.training,
            seed=unrelated_seed(seed_for(self._seed, self._samples), FOR_DATA_SET),
        )
        try:
            with _as_the_only_rank(), as_worker(place, self._parts.dataset):
                yield
                self._splits_by_worker = self._splits_by_worker or bool(asked_fields())
                if "num_workers" in asked_fields():
                    self._set_by_number = None
        except Exception as error:
            add_note(error, f"in the stream of shard {plan.shard}, after {self._samples} samples")
            raise
        finally:
            Now.sample, self._generators = None, Generators()

    def next(self, fills: bool) -> Piece:
        """With `fills`, a stream that has ended gives a placeholder of one sample."""
        plan = self._plan
        start, end = (
            (plan.shard, plan.shard + 1)
            if plan.batch_size is None
            else _native.even_cut(plan.batch_size, plan.shards, plan.shard)
        )
        samples = self._take(start, end)
        if self._set_by_number:
            raise Error(
                f"worker_init_fn sets `{self._set_by_number}` by the worker's number, without"
                " asking how many there are. A stream's workers are the shards, so data may be"
                " left out\nhint: divide it by get_worker_info().num_workers. Seeds need no"
                " worker_init_fn"
            )
        is_unaware = not (self._splits_itself or self._splits_by_worker or self._is_dealt)
        if is_unaware and not self._batches and plan.shards > 1:
            self._start(is_dealt=True)
            with self._own_turn():
                self._open({})
            samples = self._take(start, end)
        self._name_shuffled_lists()
        self._placeholder = self._placeholder or samples[:1]
        self._has_ended = len(samples) < end - start
        given = samples or (self._placeholder if fills else [])
        if fills and not given:
            raise Error(
                f"the stream of shard {plan.shard} is empty, and the step needs a sample to join"
                " the others' collectives\nhint: use fewer shards"
            )
        data = self._collate(given) if given else None
        count = len(samples) if plan.batch_size or not samples else samples_in(data)
        indices = range(self._samples, self._samples + count)
        self._batches, self._samples = self._batches + 1, indices.stop
        first, warnings, self._first, self._warnings = self._first, self._warnings, None, []
        return Piece(data, indices, not self._has_ended, self._state(), first, warnings)

    def start_again(self) -> Digest | None:
        """`Piece.start` of a second reading."""
        return ShardStream(self._original, self._plan, None, self._worker_init_fn).next(False).start

    def _take(self, start: int, end: int) -> list[Any]:
        if self._has_ended:
            return []
        with self._own_turn():
            if not self._is_dealt:
                reseed(self._private_generators(), seed_for(self._seed, self._batches))
                return list(itertools.islice(self._items, end - start))
            own, first = [], []
            whole = itertools.islice(self._items, self._plan.batch_size or self._plan.shards)
            for row, sample in enumerate(whole):
                own += [sample] * (start <= row < end)
                first += [sample] * (not self._batches and row < FIRST_SAMPLES)
            self._first = None if self._batches else digest(first)
            return own

    def _collate(self, samples: list[Any]) -> Any:
        plan = self._plan
        seed = seed_for("collate", plan.seed, plan.epoch, plan.shard, self._batches)
        found = self._tracker.generators
        seed_globals(seed)
        reseed((found[path] for path in found if path.startswith("collate_fn")), seed)
        try:
            batch = self._parts.collate_fn(samples)
        except Exception as error:
            add_note(error, f"in collating a batch of the stream of shard {plan.shard}")
            raise
        self._tracker.look(by_script=False)
        return aligned(batch)

    def _state(self) -> bytes | None:
        if self._stateful is None or not self._plan.keeps_state or self._has_ended:
            return None
        with self._own_turn():
            own = self._stateful.state_dict()
        counts = {"batches": self._batches, "samples": self._samples, "is_dealt": self._is_dealt}
        return packing.dumps(counts | {"stream": own, "generators": self._generators.states()})


def samples_in(batch: Any) -> int:
    """Of a batch that the user's code has made."""
    whole = Cut(1, 0, 0)
    with suppress(Error):
        whole.apply(batch)
    return whole.samples or 1


def _has_state(stream: object) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


@contextmanager
def _as_the_only_rank() -> Iterator[None]:
    """A stream that divided itself among the processes would depend on their number."""
    before = {name: os.environ[name] for name in _ALONE if name in os.environ}
    os.environ.update({name: _ALONE[name] for name in before})
    try:
        with patched(Now, {"is_in_stream": True}), ExitStack() as stack:
            if has_torch_group():
                alone = {"get_rank": lambda *_, **__: 0, "get_world_size": lambda *_, **__: 1}
                stack.enter_context(patched(dist, alone))
            yield
    finally:
        os.environ.update(before)
