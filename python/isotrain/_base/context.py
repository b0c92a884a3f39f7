"""The step or the sample that is being computed, and the generators that follow from it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True, kw_only=True)
class StepInfo:
    """Where in the run a step is."""

    step: int
    """The number of finished training steps."""
    phase: str
    """`"train"`, `"val"`, or the name of one of several optimizers."""
    shard: int
    samples: int
    """How many the shard has. With 0, the step runs only to join the other ranks' collectives."""


@dataclass(frozen=True, kw_only=True)
class SampleInfo:
    """One use of one sample."""

    index: int
    epoch: int
    """From 0."""
    shard: int
    training: bool
    seed: int
    """For a generator of the data set's own."""


class Now:
    step: StepInfo | None = None
    # Whether all ranks are in that step together, so that it may call collectives.
    crosses_shards = False
    sample: SampleInfo | None = None
    seed: int | None = None


def step_info() -> StepInfo | None:
    """Inside a model's step, says which it is."""
    return Now.step


def sample_info() -> SampleInfo | None:
    """Inside a data set's `__getitem__`, says which use of the sample this is."""
    return Now.sample


def seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def keeping_generators() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def follow_torch(again: bool = False) -> None:
    """Gives Python's and NumPy's generators the seed that the engine has given torch's."""
    if again or Now.seed != torch.initial_seed():
        Now.seed = torch.initial_seed()
        seed_python(Now.seed)
