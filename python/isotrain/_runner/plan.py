"""What the core is told about a run. It reads these fields by name."""

from dataclasses import dataclass

from .._native import Loading


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The checked arguments of `Runner` that say how it logs, saves and stops."""

    work_dir: str | None = None
    has_metrics: bool
    keep_best: tuple[str, bool | None] | None
    checkpoint_every: int | None
    keep_last: int
    time_limit: float | None
    log_every: int
    shows_progress: bool
    allow_reshard: bool
    allow_new_data: bool


@dataclass(frozen=True, kw_only=True)
class IdentityParts:
    """What decides the result, beside the data and the model's settings. The lists hold JSON."""

    settings: dict[str, str]
    frozen_parameters: int
    device: str | None
    updates: list[str]
    hooks: list[str]
    torch_schedulers: list[str]


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    train: Loading
    val: Loading | None
    workflow: list[int]
    """Each stage's training steps, with 0 for a validation."""
    start_after: int
    """The steps that another program has trained."""
    meta: str
    options: RunOptions
    identity: IdentityParts
