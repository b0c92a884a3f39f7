"""Reads and joins samples, with seeds that follow from their position. It runs in any process."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.containers import map_leaves
from .._base.context import FOR_DATA_SET, Now, SampleInfo, seed_for, seed_globals, unrelated_seed
from .._base.errors import Error, add_note
from .._distributed.stand_in import as_shard
from .._state.cells import GeneratorCell
from .._state.tracker import Tracker


@dataclass
class Parts:
    """The user's objects that make a batch. The paths in messages and checkpoints start here."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    shards: int | None = None
    """If it is set, `torch.distributed` gives the data set these, and the sample's shard."""


class Request(NamedTuple):
    """One shard's batch, as the engine asks for it."""

    # Each one's index and seed.
    samples: list[tuple[Any, int]]
    seed: int
    epoch: int
    shard: int
    training: bool

    def __str__(self) -> str:
        indices = [str(index) for index, _ in self.samples[:17]]
        return f"samples {', '.join(indices[:16])}{', ...' if indices[16:] else ''}"


def _aligned(leaf: Any, _: str) -> Any:
    """Kernels may round by alignment, and a tensor from a worker is always aligned."""
    is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
    return leaf.clone() if is_dense and leaf.untyped_storage().data_ptr() % 64 else leaf


def aligned(batch: Any) -> Any:
    return map_leaves(batch, _aligned)


def reseed(generators: Iterable[GeneratorCell], seed: int) -> None:
    """Each in place, since several transforms may share it, and with a seed of its own."""
    for cell in generators:
        own, generator = seed_for(seed, cell.path), cell.target
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
            bits: Any = getattr(generator, "bit_generator", generator)
            cell.write(type(bits)(own).state)
        else:
            generator.seed(own % 2**32 if isinstance(generator, np.random.RandomState) else own)


class SampleReader:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.tracker = parts, Tracker({"": parts})

    def read(self, request: Request) -> Any:
        known = self.tracker.generators.keys()
        batch = self._read_once(request)
        self.tracker.look(by_script=False)
        # A generator that was made on first use had the state of this process.
        if not self.tracker.generators.keys() <= known:
            batch = self._read_once(request)
            self.tracker.look(by_script=False)
        return aligned(batch)

    def _read_once(self, request: Request) -> Any:
        samples = []
        try:
            for index, seed in request.samples:
                samples.append(self.sample(request, index, seed))
            return self.collate(samples, request.seed)
        except Exception as error:
            rest = [index for index, _ in request.samples[len(samples) :]]
            add_note(error, f"in sample {rest[0]}" if rest else f"in collating {request}")
            if isinstance(error, StopIteration):
                # A loop over the loader would take it for the epoch's end.
                raise Error(f"the data set raised StopIteration on {request}") from error
            raise
        finally:
            Now.sample = None

    def sample(self, request: Request, index: Any, seed: int) -> Any:
        Now.sample = SampleInfo(
            index=index,
            epoch=request.epoch,
            shard=request.shard,
            training=request.training,
            seed=unrelated_seed(seed, FOR_DATA_SET),
        )
        self._seed(seed)
        if self.parts.shards is None:
            return self.parts.dataset[index]
        with as_shard(request.shard, self.parts.shards):
            return self.parts.dataset[index]

    def collate(self, samples: list[Any], seed: int) -> Any:
        self._seed(seed)
        return self.parts.collate_fn(samples)

    def _seed(self, seed: int) -> None:
        seed_globals(seed)
        reseed(self.tracker.generators.values(), seed)

    @contextmanager
    def keeping_private_generators(self) -> Iterator[None]:
        """A step or a hook may draw from the same ones, and a worker would leave them alone."""
        states = [(cell, cell.read()) for cell in self.tracker.generators.values()]
        try:
            yield
        finally:
            for cell, state in states:
                cell.write(state)
