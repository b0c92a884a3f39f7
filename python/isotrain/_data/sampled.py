"""Data sets that are read in the order of the user's sampler."""

import functools
import itertools
import json
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from .. import _native
from .._base import checks as check
from .._base.context import Generators, keeping_generators, seed_for, seed_globals
from .._base.errors import Error
from .._distributed.group import all_gather_json
from .._distributed.job import warn
from .._state.tracker import Encoded, Tracker
from .batches import Steps
from .contents import contents_of, unlike
from .indexed import IndexedSource, Requests, Wanted, fingerprint_of
from .probe import Findings
from .reading import Request
from .shard_samplers import for_shard, inner_of, is_for_one_shard
from .source import Consumer, Order
from .workers import Pool

# A sampler is drawn from in runs of about so many indices, whatever is read ahead.
INDICES_AT_ONCE = 1 << 16
# Beside those that the workers have, the steps that a thread may be pinning.
MARGIN = 4

# Each shard's indices.
Step = list[list[Any]]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    sampler: Any
    gives_batches: bool
    is_per_shard: bool
    """True if each of its batches is one shard's, as in a process of DDP."""


def _plain(index: Any) -> Any:
    return index.tolist() if isinstance(index, Tensor | np.ndarray | np.generic) else index


def _chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


class EpochOrder:
    """One epoch's steps. They are drawn on the main thread, with generators of their own."""

    def __init__(
        self, epoch: int, steps: Iterator[Step], seed: int, tracker: Tracker, kept: int | None
    ) -> None:
        """So many consumed steps are `kept` for going back, or without a number all."""
        self.epoch, self._steps, self._tracker = epoch, steps, tracker
        with keeping_generators():
            seed_globals(seed)
            self._generators = Generators()
        self._ahead: dict[int, Step] = {}
        self.consumed: deque[tuple[Step | None, int]] = deque(maxlen=kept)
        """Each with the checksum before it."""
        self._has_ended = False
        self.position = self.checksum = 0
        """The steps that have been consumed, and a hash of their indices."""

    def draw(self, ahead: int) -> None:
        while len(self._ahead) < ahead and not self._has_ended:
            self._tracker.look(by_script=True, thoroughly=True)
            with keeping_generators():
                self._generators.restore()
                drawn, self._has_ended = 0, True
                for step in self._steps:
                    self._ahead[self.position + len(self._ahead)] = step
                    drawn += sum(map(len, step))
                    if drawn >= INDICES_AT_ONCE:
                        self._has_ended = False
                        break
                self._generators = Generators()
            self._tracker.look(by_script=False, thoroughly=True)

    def step(self, number: int) -> Step | None:
        return self._ahead.get(number)

    def consume(self, ahead: int) -> None:
        step = self._ahead.pop(self.position, None)
        self.consumed.append((step, self.checksum))
        self.checksum = zlib.crc32(repr(step).encode(), self.checksum)
        self.position += 1
        self.draw(ahead)

    def go_back(self) -> None:
        step, self.checksum = self.consumed.pop()
        self.position -= 1
        if step is not None:
            self._ahead[self.position] = step


class SampledSource(IndexedSource):
    draws_order = True

    def __init__(self, sampling: Sampling, order: Order, consumer: Consumer, pool: Pool) -> None:
        super().__init__(order, consumer, pool)
        self._sampling, given = sampling, sampling.sampler
        self._name = "batch_sampler" if sampling.gives_batches else "sampler"
        self._is_divided = is_for_one_shard(given) and order.training
        self._samplers = [given]
        with keeping_generators():
            seed_globals(seed_for("samplers", order.seed))
            if is_for_one_shard(given):
                # Validation takes each sample once, so it needs no part that is padded.
                parts = consumer.shards if self._is_divided else 1
                self._samplers = [for_shard(given, shard, parts) for shard in range(parts)]
        for sampler in self._samplers:
            if isinstance(sampler, Iterator) or not isinstance(sampler, Iterable):
                raise check.wrong_type(self._name, "something to iterate in each epoch", sampler)
        self._sizes = [
            len(range(*_native.even_cut(order.batch_size, consumer.shards, shard)))
            for shard in range(consumer.shards)
        ]
        if self._is_divided and not sampling.gives_batches and not all(self._sizes):
            raise ValueError(f"batch_size must be at least the {consumer.shards} shards")
        roots = {f"shard {shard}'s sampler": own for shard, own in enumerate(self._samplers)}
        dataset = pool.reader.parts.dataset
        self._state = Tracker(
            {self._name: given} | roots, lambda value: value is dataset, follows_generators=True
        )
        self._contents = functools.partial(
            contents_of, roots, lambda value: value is dataset, is_new=False
        )
        objects = self._state.objects.items()
        self._iterator = next((path for path, own in objects if isinstance(own, Iterator)), None)
        self._given_attributes = dict(getattr(given, "__dict__", {}))
        self.length = self._expected_steps()
        self._order: EpochOrder | None = None
        self._earlier: deque[Step] = deque()
        self._keeps_order = False
        self._at_start: Encoded = {}
        self._resumes: dict[str, Any] | None = None

    def probe(self, is_watched: bool, indices: list[Any] | None = None) -> Findings:
        """The data set may take no other indices than the sampler's."""
        findings = super().probe(is_watched)
        if findings.could_read:
            return findings
        with keeping_generators(), self._state.preserving():
            seed_globals(seed_for("samplers", self.order.seed))
            steps = list(itertools.islice(self._steps(), MARGIN))
        first = [index for step in steps for own in step for index in own]
        return replace(super().probe(is_watched, first), samples={})

    def _expected_steps(self) -> int | None:
        order, shards, first = self.order, self.consumer.shards, self._samplers[0]
        try:
            with keeping_generators(), self._state.preserving():
                seed_globals(seed_for("samplers", order.seed))
                count = len(first) if isinstance(first, Sized) else None
        except (TypeError, NotImplementedError):
            return None
        if not count or count >= 2**62:
            return None
        if self._sampling.gives_batches:
            size = shards if self._sampling.is_per_shard and not self._is_divided else 1
        else:
            size = self._sizes[0] if self._is_divided else order.batch_size
        return (count // size if order.drop_last else -(-count // size)) or None

    def settings(self) -> str:
        dataset, order = self.pool.reader.parts.dataset, self.order
        settings = {
            "samples": len(dataset) if isinstance(dataset, Sized) else None,
            "fingerprint": f"{fingerprint_of(dataset):x}",
            "order": self._name,
            "batch_size": None if self._sampling.gives_batches else order.batch_size,
            "drop_last": order.drop_last,
            "seed": order.seed,
        }
        return json.dumps({key: value for key, value in settings.items() if value is not None})

    def _steps(self) -> Iterator[Step]:
        order, sampling, shards = self.order, self._sampling, self.consumer.shards
        lanes: list[Iterator[list[Any]]] = []
        for shard, sampler in enumerate(self._samplers):
            size = self._sizes[shard] if self._is_divided else order.batch_size
            lanes.append(self._batches_of(sampler, size))
        if self._is_divided:
            ended: list[Any] = []
            rows = (
                map(list, zip(*lanes, strict=False))
                if order.drop_last
                else map(list, itertools.zip_longest(*lanes, fillvalue=ended))
            )
            yield from rows
        elif sampling.gives_batches and sampling.is_per_shard:
            for step in _chunks(lanes[0], shards):
                if len(step) == shards or not order.drop_last:
                    yield step + [[]] * (shards - len(step))
        else:
            for batch in lanes[0]:
                cuts = (_native.even_cut(len(batch), shards, shard) for shard in range(shards))
                yield [batch[start:end] for start, end in cuts]

    def _batches_of(self, sampler: Iterable[Any], size: int) -> Iterator[list[Any]]:
        if self._sampling.gives_batches:
            batches = (check.items("each batch of batch_sampler", _plain(own)) for own in sampler)
            return (list(map(_plain, batch)) for batch in batches if batch)
        chunks = _chunks(map(_plain, sampler), size)
        return (batch for batch in chunks if len(batch) == size or not self.order.drop_last)

    def _begin(self, epoch: int) -> EpochOrder:
        self._pass_on_changes()
        self._state.look(by_script=True, thoroughly=True)
        if self.consumer.saves:
            self._at_start = self._state.encode(own_too=True)
            if epoch and self._iterator:
                warn(
                    f"`{self._iterator}` is an iterator, which no checkpoint can hold, so a resume"
                    " would start it anew\nhint: keep the position as a number"
                )
                self._iterator = None
        for sampler in self._samplers:
            for own in (sampler, inner_of(sampler)):
                if hasattr(own, "set_epoch"):
                    own.set_epoch(epoch)
        self._state.look(by_script=False)
        seed = seed_for("sampler", self.order.seed, epoch)
        kept = None if self.is_sequential and self.consumer.job.is_elastic else 1
        order = self._order = EpochOrder(epoch, self._steps(), seed, self._state, kept)
        order.draw(self._steps_ahead + MARGIN)
        first = zlib.crc32(repr(list(map(order.step, range(MARGIN)))).encode())
        if len(set(all_gather_json(self.consumer.job, first))) > 1:
            raise Error(
                f"the ranks' {self._name} gives them different indices in epoch {epoch}\n"
                "hint: seed its generator alike on every rank. One that divides the data among"
                " the ranks needs the attributes `rank` and `num_replicas`"
            )
        return order

    def _pass_on_changes(self) -> None:
        """A hook sees the sampler that was given, and not those that were built from it."""
        given, before = self._sampling.sampler, self._given_attributes
        self._given_attributes = dict(getattr(given, "__dict__", {}))
        for key, value in self._given_attributes.items():
            for own in self._samplers if value is not before.get(key) else []:
                vars(own)[key] = value

    def deal(self, epoch: int, step: int, repeats: bool) -> None:
        """The sampler has moved on, so the order that it has given must serve again."""
        if repeats and (order := self._order) and order.epoch == epoch:
            while order.position > step:
                order.go_back()
            self._earlier = deque(own or [] for own, _ in order.consumed if self.is_sequential)
            self._keeps_order = True

    def go_to(self, epoch: int, start: int) -> None:
        order, ahead = self._order, self._steps_ahead + MARGIN
        keeps_order, self._keeps_order = self._keeps_order, False
        if (
            not (start or keeps_order)
            or not order
            or (order.epoch, order.position) != (epoch, start)
        ):
            order = self._order = self._begin(epoch)
            # A data set with state reads these batches again.
            self._earlier = deque()
            while order.position < start:
                self._earlier.extend([order.step(order.position) or []] * self.is_sequential)
                order.consume(ahead)
            self._finish_resume(order)

    def batches(self, epoch: int, start: int = 0, last_step: int | None = None) -> Steps:
        self.go_to(epoch, start)
        order = self._order
        assert order
        with closing(super().batches(epoch, start)) as batches:
            for batch in batches:
                order.consume(self._steps_ahead + MARGIN)
                yield batch

    def _finish_resume(self, order: EpochOrder) -> None:
        saved, self._resumes = self._resumes, None
        if not saved:
            return
        self._state.apply(saved["changes"])
        if saved["checksum"] != order.checksum:
            self.differs(f"the {self._name} gives other indices than it did before the checkpoint")

    def _requests(self, epoch: int, start: int, last_step: int | None) -> Requests:
        order, consumer = self._order, self.consumer
        assert order
        for number in itertools.count(start):
            step = self._earlier.popleft() if self._earlier else order.step(number)
            if step is None:
                return
            any_index = next((indices[:1] for indices in step if indices), [])
            is_short = number > 0 and order.step(number + 1) is None
            yield [
                self._wanted(step[shard], any_index, (epoch, number, shard), is_short)
                for shard in consumer.place.local
                if step and (step[shard] or consumer.fills)
            ]

    def _wanted(
        self, own: list[Any], placeholder: list[Any], at: tuple[int, int, int], is_short: bool
    ) -> Wanted:
        seed, (epoch, _, shard) = seed_for("batch", self.order.seed, *at), at
        samples = [(index, seed_for(seed, row)) for row, index in enumerate(own or placeholder)]
        # For messages, which the core writes.
        numbers = [at if type(at) is int and at >= 0 else row for row, at in enumerate(own)]
        return Wanted(numbers, Request(samples, seed, epoch, shard, self.order.training), is_short)

    def state(self) -> dict[str, Any]:
        self._state.look(by_script=True, thoroughly=True)
        if self._resumes:
            return self._resumes
        return {
            "at_start": self._at_start,
            "changes": self._state.encode(),
            "at_end": self._state.encode(own_too=True),
            "checksum": self._order.checksum if self._order else 0,
            "contents": {path: list(own) for path, own in self._contents().items()},
            "shards": self.consumer.shards,
        }

    def load_state(self, state: dict[str, Any], is_within_epoch: bool) -> None:
        if "checksum" in state:
            self._state.apply_as_own(state["at_start" if is_within_epoch else "at_end"])
            self._state.apply({} if is_within_epoch else state["changes"])
            self._resumes = state if is_within_epoch else None
            is_compared = not is_within_epoch and state["shards"] == self.consumer.shards
            if is_compared and (paths := unlike(state["contents"], self._contents())):
                self.differs(f"`{paths[0]}` is another than it was")

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        resumes, self._resumes = self._resumes, None
        with self._state.preserving():
            yield
        self._resumes, self._order = resumes, None
