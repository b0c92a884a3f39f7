"""A Python hook, as the loop calls it."""

import difflib
import re
from collections.abc import Callable
from typing import Any

from .._base import checks as check
from .._base.context import follow_torch
from .._base.upstream import base_named
from .._distributed.job import warn
from .._native import Checkpoint
from .._state import state_dict as state_codec
from .hooks import Hook, LoopHook, Priority

STAGES = [
    f"{when}_{mode}_{what}"
    for when in ["before", "after"]
    for mode in ["train", "val"]
    for what in ["epoch", "iter"]
]
POINTS = ["before_run", "after_run", "after_ranks_changed", *STAGES]
# The method that serves a point in both modes, such as `before_iter`.
GENERAL = {point: re.sub("_(train|val)_", "_", point) for point in POINTS}
# mmcv's hooks that do what the engine does, and the runner's argument for it.
REPLACED = {
    "OptimizerHook": "clip_norm, precision and shards",
    "CheckpointHook": "checkpoint_every and keep_last",
    "LoggerHook": "log_every",
    "IterTimerHook": "log_every",
    "EMAHook": "hooks=[isotrain.Ema(decay)]",
    "EvalHook": "metrics and keep_best",
    "DistSamplerSeedHook": "loader",
}


def _method(hook: object, point: str) -> Callable[[Any], object] | None:
    return getattr(hook, point, None) or getattr(hook, GENERAL[point], None)


def check_hook(hook: object) -> None:
    if isinstance(hook, type) or not any(_method(hook, point) for point in POINTS):
        raise check.wrong_type("hook", "an object with methods such as after_train_iter", hook)
    known = {*POINTS, *GENERAL.values()}
    for name in sorted(set(dir(type(hook))) - known):
        if name.startswith(("before_", "after_", "on_")):
            (nearest,) = difflib.get_close_matches(name.replace("_step", "_iter"), known, 1, 0)
            warn(f"{type(hook).__name__}.{name} is never called: is it {nearest}?")
    for name in (name for name in REPLACED if base_named(hook, "mmcv", name)):
        raise ValueError(f"hook cannot be mmcv's {name}: use the runner's {REPLACED[name]}")


def priority_of(priority: object) -> int:
    if isinstance(priority, str):
        return Priority[check.one_of("priority", priority.upper(), Priority.__members__)]
    # mmcv's own priorities are an enum.
    return check.whole("priority", getattr(priority, "value", priority), 0, 100)


def _has_own(hook: object, names: list[str]) -> bool:
    def is_own(name: str) -> bool:
        method = getattr(hook, name, None)
        return bool(method) and getattr(method, "__func__", None) is not getattr(Hook, name)

    return any(map(is_own, names))


def _acts_at_training_steps(hook: object) -> bool:
    return _has_own(hook, ["before_train_iter", "after_train_iter", "before_iter", "after_iter"])


class HookAdapter(LoopHook):
    def __init__(self, hook: Any, priority: int, number: int, runner: Any, name: str) -> None:
        """`number` tells it from earlier hooks of that name."""
        self.hook, self.priority, self.runner = hook, priority, runner
        self.waits_for_steps = bool(getattr(hook, "waits_for_steps", _acts_at_training_steps(hook)))
        points = [name for point in STAGES if "_val_" in point for name in (point, GENERAL[point])]
        # A scheduler only reads the result.
        self.acts_at_validation = _has_own(hook, points) and not hasattr(hook, "_needs_validation")
        self.name = name
        self.key = f"hook-{re.sub('[^a-z0-9]', '', self.name.lower())}-{number}"
        self.methods = {point.replace("_iter", "_step"): _method(hook, point) for point in POINTS}
        if not _acts_at_training_steps(hook):
            # Seeding the generators for a method that does nothing would slow every step.
            self.methods |= {"before_train_step": None, "after_train_step": None}
        self.points = {
            point.replace("_iter", "_step")
            for point in STAGES
            if _has_own(hook, [point, GENERAL[point]])
        }
        """Those within a run at which it does something."""
        self.has_state = hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict")

    def call(self, point: str) -> None:
        if method := self.methods[point]:
            follow_torch()
            method(self.runner)
        if point == "before_run" and self.runner.work_dir and self._keeps_state():
            # A state that cannot be saved should not wait for the first checkpoint to say so.
            state_codec.encode(self.hook.state_dict(), self.name)

    def after_ranks_changed(self) -> None:
        HookAdapter.call(self, "after_ranks_changed")

    def _keeps_state(self) -> bool:
        return self.has_state and self.runner.rank == 0

    def save(self, checkpoint: Checkpoint) -> None:
        if self._keeps_state():
            checkpoint.put_tensors(self.key, state_codec.encode(self.hook.state_dict(), self.name))

    def load(self, checkpoint: Checkpoint) -> None:
        if self.has_state and (tensors := checkpoint.take_tensors(self.key)):
            self.hook.load_state_dict(state_codec.decode(tensors))
