"""The step or the sample that is being computed, and the generators that follow from it."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

FOR_NUMPY, FOR_DATA_SET = 1, 2


@dataclass(frozen=True, kw_only=True)
class StepInfo:
    """Where in the run a step is, as `step_info` returns it.

    Args:
        step: The number of finished training steps.
        phase: `"train"`, `"val"`, or the name of one of several optimizers.
        shard: The shard that is being computed, from 0.
        samples: How many samples the shard has. With 0, the step runs only to join the other
            shards' collectives.
        val_set: The name of the validation set, if there are several.
    """

    step: int
    phase: str
    shard: int
    samples: int
    val_set: str | None = None


@dataclass(frozen=True, kw_only=True)
class SampleInfo:
    """One use of one sample, as `sample_info` returns it.

    Args:
        index: The sample's index in the data set.
        epoch: The epoch, from 0.
        shard: The shard whose batch the sample is for, from 0.
        training: Whether it is read for training, or else for validation.
        seed: A seed for this use of the sample, for a generator of the data set's own.
    """

    index: int
    epoch: int
    shard: int
    training: bool
    seed: int


class Now:
    step: StepInfo | None = None
    sample: SampleInfo | None = None
    is_in_stream = False
    seed: int | None = None
    engines_seed: int | None = None
    """What the engine last gave torch's generator."""


class _Script:
    seed = 0
    # Unless it is seeded, torch draws 64 bits when it is imported.
    unseeded = torch.initial_seed() if torch.initial_seed() >= 2**40 else None


def script_seed() -> int:
    """What the script last gave `torch.manual_seed`, or else 0."""
    if (seed := torch.initial_seed()) not in (Now.engines_seed, _Script.unseeded):
        _Script.seed = seed
    return _Script.seed


def step_info() -> StepInfo | None:
    """Inside a model's step, says which step and shard it is.

    Returns:
        The step's position in the run, or `None` outside a step.

    Examples:
        >>> def step(model, batch):
        ...     info = isotrain.step_info()
        ...     print(info.phase, info.step, info.shard, info.samples)
        ...     return model(batch).mean()
        >>> net = isotrain.DataParallel(torch.nn.Linear(1, 1), shards=2, step=step)
        >>> outputs = net.train_step(torch.ones(4, 1))
        train 0 0 2
        train 0 1 2
    """
    return Now.step


def sample_info() -> SampleInfo | None:
    """Inside a data set's `__getitem__`, says which use of the sample this is.

    Returns:
        The sample's index, epoch, shard and seed, or `None` unless isotrain is reading a sample.

    Examples:
        >>> class Epochs:
        ...     def __len__(self):
        ...         return 2
        ...
        ...     def __getitem__(self, index):
        ...         return isotrain.sample_info().epoch
        >>> loader = isotrain.DataLoader(Epochs(), batch_size=2)
        >>> list(loader), list(loader)
        ([tensor([0, 0])], [tensor([1, 1])])
    """
    return Now.sample


def unrelated_seed(seed: int, use: int) -> int:
    """Another generator's seed. Given one seed, torch and NumPy would draw the same integers."""
    # One round of SplitMix64, so that the low 32 bits, which those two take, depend on all others.
    mixed = (seed + use * 0x9E3779B97F4A7C15) % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    return mixed ^ mixed >> 32


def seed_for(*key: object) -> int:
    """A seed that follows from numbers and strings, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def seed_globals(seed: int) -> None:
    """Seeds Python's, NumPy's and torch's generators on the CPU."""
    seed_python(seed)
    torch.default_generator.manual_seed(seed)


def seed_python(seed: int) -> None:
    # Python's generator hashes its seed itself.
    random.seed(seed)
    np.random.seed(unrelated_seed(seed, FOR_NUMPY) % 2**32)


class Generators:
    """The states of Python's, NumPy's and torch's global generators on the CPU."""

    def __init__(self) -> None:
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def states(self) -> list[Any]:
        return list(self._states)

    def set_states(self, states: list[Any]) -> None:
        """Takes what `states` has given."""
        self._states = states[0], states[1], states[2]

    def restore(self) -> None:
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        torch.set_rng_state(self._states[2])


@contextmanager
def keeping_generators() -> Iterator[None]:
    generators, engines_seed = Generators(), Now.engines_seed
    try:
        yield
    finally:
        generators.restore()
        Now.engines_seed = engines_seed


def follow_torch(again: bool = False) -> None:
    """Seeds Python's and NumPy's generators from the seed that the engine has given torch's."""
    if again or Now.seed != torch.initial_seed():
        Now.seed = torch.initial_seed()
        seed_python(Now.seed)
