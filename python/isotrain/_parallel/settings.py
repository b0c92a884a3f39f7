"""A wrapped model's settings."""

from dataclasses import dataclass

import torch

AUTOCAST_DTYPES = {"full": None, "fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    """The checked arguments of `DataParallel`. The core reads them by these names."""

    shards: int
    seed: int
    threads: int
    precision: str
    on_non_finite: str
    reduce: str
    deterministic: bool
    fast_kernels: bool
    broadcast_buffers: bool
    bucket_cap_mb: float
    dim: int
    cross_shard: bool


@dataclass(frozen=True)
class Phase:
    """One loss and update within a step. Most steps have one phase; a GAN's has two."""

    name: str
    prefixes: list[str] | None = None
    """The starts of the names of the parameters that it trains, unless it trains all."""
