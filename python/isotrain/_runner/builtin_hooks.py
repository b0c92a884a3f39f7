"""The built-in hooks. Their rules are the core's, and each run starts them anew."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._base import checks as check
from .._optim.updates import Update
from .._parallel.replica import Replica
from .ema import Averaging
from .hooks import LoopHook, Priority


@dataclass(frozen=True, kw_only=True)
class RunParts:
    """What a built-in hook works on."""

    progress: _native.Progress
    updates: list[Update]
    replica: Replica
    work_dir: str | None


class BuiltInHook:
    """One that runs inside the engine, at a priority of its own."""

    _needs_validation = False

    def _start(self, run: RunParts) -> LoopHook:
        raise NotImplementedError

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise TypeError(
                f"{cls.__name__} must derive from Hook: a built-in one runs inside the engine"
            )


def goal(name: str, metric: object, mode: str | None) -> tuple[str, bool | None]:
    """Without a `mode`, the name must be a usual one, such as `loss` or `accuracy`."""
    maximize = None if mode is None else check.one_of("mode", mode, ["min", "max"]) == "max"
    return check.instance(name, metric, str, "the name of a validation value"), maximize


class Ema(BuiltInHook):
    """Keeps a moving average of the weights, which ends up in `model-ema.safetensors`.

    With `validate`, validations use the average, and so does the file of the best weights.
    """

    def __init__(self, decay: float, *, validate: bool = False) -> None:
        if check.number("decay", decay) > 1:
            raise ValueError(f"decay must be at most 1, not {decay}")
        self._decay, self._needs_validation = float(decay), bool(validate)

    def _start(self, run: RunParts) -> LoopHook:
        return Averaging(self._decay, self._needs_validation, run.replica, run.work_dir)


class _WatchingValidation(LoopHook):
    """Passes each validation to a rule of the core, whose state is in the checkpoint."""

    def __init__(self, rule: _native.EarlyStopping | _native.Scheduler, run: RunParts) -> None:
        self._rule, self._run, self.settings = rule, run, rule.settings()

    def call(self, point: str) -> None:
        if point == "after_val_epoch":
            self._rule.after_validation(self._run.progress)

    def save(self, checkpoint: _native.Checkpoint) -> None:
        self._rule.save(checkpoint)

    def load(self, checkpoint: _native.Checkpoint) -> None:
        self._rule.load(checkpoint)


class _Scheduling(_WatchingValidation):
    priority = Priority.VERY_HIGH

    def __init__(self, scheduler: _native.Scheduler, setting: str, run: RunParts) -> None:
        super().__init__(scheduler, run)
        self._scheduler, self._setting = scheduler, setting

    def call(self, point: str) -> None:
        progress, updates = self._run.progress, self._run.updates
        if point == "before_run":
            self._scheduler.begin(progress, [update.current() for update in updates])
        elif point == "before_train_step":
            for index, value in self._scheduler.values(progress):
                updates[index].set(self._setting, value)
        else:
            super().call(point)


class EarlyStopping(BuiltInHook):
    """Ends the run after `patience` validations in which `metric` has not improved.

    `mode` is `"min"` or `"max"`. It is needed unless the name is a usual one.
    """

    _needs_validation = True

    def __init__(
        self, metric: str, patience: int, *, min_delta: float = 0, mode: str | None = None
    ) -> None:
        self._native = _native.EarlyStopping(
            goal("metric", metric, mode),
            check.whole("patience", patience),
            check.number("min_delta", min_delta),
        )

    def _start(self, run: RunParts) -> LoopHook:
        return _WatchingValidation(self._native.copy(), run)


class Scheduler(BuiltInHook):
    """Multiplies the rate or the momentum by one of a recipe's curves, with that curve's numbers.

    `warmup` is as in a recipe: `{"type": "linear", "steps": 500, "start": 0.1}`.
    """

    def __init__(
        self,
        curve: str,
        *,
        by_epoch: bool = False,
        warmup: Mapping[str, Any] | None = None,
        of: str = "lr",
        phase: str | None = None,
        **numbers: Any,
    ) -> None:
        self._needs_validation = curve == "plateau"
        self._of, self._phase = of, phase
        self._native = _native.Scheduler(
            check.as_json("the curve's numbers", numbers | {"type": curve}),
            check.as_json("warmup", warmup),
            bool(by_epoch),
            check.one_of("of", of, ["lr", "momentum"]) == "momentum",
            phase,
        )

    def _start(self, run: RunParts) -> LoopHook:
        return _Scheduling(self._native.copy(), self._of, run)
