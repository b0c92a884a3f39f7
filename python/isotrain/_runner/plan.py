"""What the core is told about a run. It reads these fields by name."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import _native
from .._base import checks as check
from .._distributed.group import settled
from .builtin_hooks import goal


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The checked arguments that say how long a run is, and how it logs, saves and stops."""

    max_epochs: int | None
    max_iters: int | None
    work_dir: str | None
    has_metrics: bool = False
    keep_best: tuple[str, bool | None] | None
    checkpoint_every: int | None
    keep_last: int
    time_limit: float | None
    log_every: int
    shows_progress: bool
    allow_reshard: bool
    allow_new_data: bool
    allow_new_model: bool
    fingerprints: bool
    audit_every: int | None
    split_optimizer: bool
    meta: dict[str, Any]
    settings: dict[str, str]
    """Each as JSON."""


def checked_options(given: Mapping[str, Any]) -> RunOptions:
    """From the arguments that `Run` and `Runner` share."""
    if (given["max_epochs"] is None) == (given["max_iters"] is None):
        raise ValueError("give either max_epochs or max_iters")
    best = given["keep_best"]
    watched, mode = best if isinstance(best, tuple) else (best, None)
    counts = ["max_epochs", "max_iters", "checkpoint_every", "audit_every"]
    own: dict[str, Any] = {name: check.optional(check.whole, name, given[name]) for name in counts}
    own |= {name: bool(given[name]) for name in given if name.startswith("allow_")}
    own |= {
        key: check.instance(key, given[key], bool) for key in ["fingerprints", "split_optimizer"]
    }
    if trial := _native.Trial.current():
        # In a replay, other data is better named by the step and the shard in which it shows.
        own |= {"fingerprints": True, "allow_new_data": trial.is_replay}
    return RunOptions(
        **own,
        work_dir=_native.work_dir_for(check.optional(check.path, "work_dir", given["work_dir"])),
        keep_best=None if best is None else goal("keep_best", watched, mode),
        keep_last=check.whole("keep_last", given["keep_last"]),
        time_limit=check.optional(check.number, "time_limit", given["time_limit"]),
        log_every=check.whole("log_every", given["log_every"]),
        shows_progress=bool(given["progress"]),
        meta=check.mapping("meta", given["meta"]),
        # Read back before sorting, since a dict's keys may be of several types.
        settings={
            str(key): json.dumps(
                json.loads(check.as_json(f"settings[{key!r}]", value)), sort_keys=True
            )
            for key, value in check.mapping("settings", given["settings"]).items()
        },
    )


class StoredChoices(NamedTuple):
    """What the engine chose for the run in a folder. A resume keeps to it."""

    seed: int | None = None
    shuffles_a_list: bool = False
    schedulers_by_epoch: list[bool] = []  # noqa: RUF012


def stored_choices(job: _native.Job, work_dir: str | None) -> StoredChoices:
    found = _native.choices_of_run(work_dir) if work_dir and job.rank == 0 else None
    return StoredChoices(*settled(job, "choices", found) or ())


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
class Workflow:
    stages: list[int] = field(default_factory=lambda: [1])
    """Each one's training steps or epochs, with 0 for a validation."""
    counts_epochs: bool = True


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    train: str
    val: dict[str, str]
    """The JSON of each set's data and order."""
    workflow: list[int]
    workflow_counts_epochs: bool
    saves_before_validation: bool
    start_after: int
    """The steps that another program has trained."""
    meta: str
    options: RunOptions
    identity: IdentityParts
