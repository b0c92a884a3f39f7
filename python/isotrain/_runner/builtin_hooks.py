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
    """Keeps an exponential moving average of the weights, as one of a `Runner`'s `hooks`.

    The average starts as the initial weights, and ends up in `model-ema.safetensors` in the
    `work_dir`. Without `validate`, the runner must have a `work_dir`.

    Args:
        decay: The share of the old average that stays at each step, such as 0.999.
        validate: Validations use the average, and so does the file of the best weights.

    Examples:
        >>> def step(model, batch):
        ...     return model(batch).square().mean()
        >>> model = torch.nn.Linear(2, 1)
        >>> loader = isotrain.DataLoader(list(torch.ones(2, 2)), batch_size=2)
        >>> sgd, hooks = isotrain.SGD(0.1), [isotrain.Ema(0.99)]
        >>> runner = isotrain.Runner(
        ...     model, sgd, step=step, max_iters=2, hooks=hooks, work_dir="runs/ema"
        ... )
        >>> finished = runner.run(loader)
        >>> loaded = isotrain.load_checkpoint(model, "runs/ema/model-ema.safetensors")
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
    """Ends the run once a validation value has stopped improving, as one of a `Runner`'s `hooks`.

    Args:
        metric: The name of the validation value to watch.
        patience: The run ends after this many validations in a row without an improvement.
        min_delta: By how much a value must beat the best to count as an improvement.
        mode: `"min"` or `"max"`, whichever is better. It is needed unless the name is a usual
            one, such as `loss` or `accuracy`.

    Examples:
        With a learning rate of 0, the second validation is no better than the first:

        >>> def step(model, batch):
        ...     return model(batch).square().mean()
        >>> model = torch.nn.Linear(2, 1)
        >>> loader = isotrain.DataLoader(list(torch.ones(2, 2)), batch_size=2)
        >>> sgd, hooks = isotrain.SGD(0.0), [isotrain.EarlyStopping("loss", patience=1)]
        >>> runner = isotrain.Runner(model, sgd, step=step, max_epochs=10, hooks=hooks)
        >>> finished = runner.run([loader, loader])
        >>> runner.epoch
        2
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
    """Multiplies the initial learning rate or momentum by a curve, such as a cosine.

    Give it to a `Runner` as its `scheduler` or among its `hooks`. It works with isotrain's
    optimizers and with torch's. The curves are those of a recipe, and take these numbers:

    - `"constant"`: none
    - `"step"`: `every`, `gamma`
    - `"multi_step"`: `milestones`, `gamma`
    - `"exponential"`: `gamma`
    - `"polynomial"`: `power`, `end`
    - `"cosine"`: `end`
    - `"cosine_restarts"`: `period`, `growth`, `end`
    - `"one_cycle"`: `start`, `peak_at` (a share of the run), `end`
    - `"plateau"`: `metric`, `gamma`, `patience` (in validations), `maximize`

    Args:
        curve: The name of the curve.
        by_epoch: Whether the curve counts epochs, or else steps.
        warmup: A further multiplier that rises from `start` to 1, as in `{"type": "linear",
            "steps": 500, "start": 0.1}`. The type can also be `constant` or `exponential`.
        of: `"lr"`, or `"momentum"`, which for Adam is the first beta.
        phase: The name of the one optimizer to schedule, if the step has a phase for each of
            several. By default, all are scheduled.
        **numbers: The curve's numbers. `end` is the multiplier at the end of the run.

    Examples:
        >>> def step(model, batch):
        ...     return model(batch).square().mean()
        >>> model = torch.nn.Linear(2, 1)
        >>> loader = isotrain.DataLoader(list(torch.ones(2, 2)), batch_size=2)
        >>> halving = isotrain.Scheduler("step", every=1, gamma=0.5)
        >>> sgd = isotrain.SGD(0.1)
        >>> runner = isotrain.Runner(model, sgd, step=step, max_iters=3, scheduler=halving)
        >>> finished = runner.run(loader)
        >>> runner.current_lr()  # that of the third step
        [0.025]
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
