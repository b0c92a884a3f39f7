"""Hooks: the base class with mmcv's methods, and the built-in ones."""

from collections.abc import Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from torch.optim import lr_scheduler

from . import _checks as check
from . import _native

if TYPE_CHECKING:
    from ._runner import Runner


class Priority(IntEnum):
    """Lower numbers run first. Schedulers have 10, and the log 90."""

    HIGHEST = 0
    VERY_HIGH = 10
    HIGH = 30
    ABOVE_NORMAL = 40
    NORMAL = 50
    BELOW_NORMAL = 60
    LOW = 70
    VERY_LOW = 90
    LOWEST = 100


class Hook:
    """Code that a `Runner` calls on every rank. Override the points that you need.

    `before_iter` and the like serve both training and validation, unless their own are overridden.

    With `state_dict` and `load_state_dict` methods, a hook's state on rank 0 is kept in
    checkpoints. A run that resumes within an epoch does not call `before_train_epoch` again, and
    one that is interrupted does not reach `after_run`.
    """

    priority: int | str = Priority.NORMAL

    def before_run(self, runner: "Runner") -> None: ...
    def after_run(self, runner: "Runner") -> None: ...
    def before_epoch(self, runner: "Runner") -> None: ...
    def after_epoch(self, runner: "Runner") -> None: ...
    def before_iter(self, runner: "Runner") -> None: ...
    def after_iter(self, runner: "Runner") -> None: ...

    def before_train_epoch(self, runner: "Runner") -> None:
        self.before_epoch(runner)

    def after_train_epoch(self, runner: "Runner") -> None:
        self.after_epoch(runner)

    def before_val_epoch(self, runner: "Runner") -> None:
        self.before_epoch(runner)

    def after_val_epoch(self, runner: "Runner") -> None:
        self.after_epoch(runner)

    def before_train_iter(self, runner: "Runner") -> None:
        self.before_iter(runner)

    def after_train_iter(self, runner: "Runner") -> None:
        self.after_iter(runner)

    def before_val_iter(self, runner: "Runner") -> None:
        self.before_iter(runner)

    def after_val_iter(self, runner: "Runner") -> None:
        self.after_iter(runner)

    def every_n_epochs(self, runner: "Runner", n: int) -> bool:
        """Whether this epoch's number, from 1, is a multiple of `n`."""
        return n > 0 and (runner.epoch + 1) % n == 0

    def every_n_inner_iters(self, runner: "Runner", n: int) -> bool:
        """The same for the step within the epoch."""
        return n > 0 and (runner.inner_iter + 1) % n == 0

    def every_n_iters(self, runner: "Runner", n: int) -> bool:
        """The same for the step within the run."""
        return n > 0 and (runner.iter + 1) % n == 0

    def end_of_epoch(self, runner: "Runner") -> bool:
        return runner.inner_iter + 1 == len(runner.data_loader)

    def is_last_epoch(self, runner: "Runner") -> bool:
        return runner.epoch + 1 == runner.max_epochs

    def is_last_iter(self, runner: "Runner") -> bool:
        return runner.iter + 1 == runner.max_iters


class BuiltInHook:
    """One that runs inside the engine, at a priority of its own."""

    _native: _native.BuiltInHook
    _needs_validation = False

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
    """Keeps a moving average of the weights, which ends up in `model-ema.safetensors`."""

    def __init__(self, decay: float) -> None:
        if check.number("decay", decay) > 1:
            raise ValueError(f"decay must be at most 1, not {decay}")
        self._native = _native.BuiltInHook.ema(decay)


class EarlyStopping(BuiltInHook):
    """Ends the run after `patience` validations in which `metric` has not improved.

    `mode` is `"min"` or `"max"`. It is needed unless the name is a usual one.
    """

    _needs_validation = True

    def __init__(
        self, metric: str, patience: int, *, min_delta: float = 0, mode: str | None = None
    ) -> None:
        self._native = _native.BuiltInHook.early_stopping(
            goal("metric", metric, mode),
            check.whole("patience", patience),
            check.number("min_delta", min_delta),
        )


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
        self._native = _native.BuiltInHook.scheduler(
            check.as_json("the curve's numbers", numbers | {"type": curve}),
            check.as_json("warmup", warmup),
            bool(by_epoch),
            check.one_of("of", of, ["lr", "momentum"]) == "momentum",
            phase,
        )


class TorchScheduler(Hook):
    """Steps one of torch's schedulers after each epoch or step.

    `ReduceLROnPlateau` is stepped after each validation, with its `metric`: by default the loss.
    """

    priority = Priority.VERY_HIGH

    def __init__(self, scheduler: Any, *, by_epoch: bool = True, metric: str | None = None) -> None:
        if not all(hasattr(scheduler, name) for name in ["step", "state_dict", "load_state_dict"]):
            raise check.wrong_type("scheduler", "one of torch.optim.lr_scheduler", scheduler)
        self.scheduler, self._by_epoch, self._metric = scheduler, by_epoch, metric or "loss"
        self._needs_validation = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        if self._needs_validation and scheduler.mode == "max" and metric is None:
            raise ValueError(
                "the scheduler looks for a rising value, and would be given the loss\n"
                'hint: name the value, as in TorchScheduler(scheduler, metric="accuracy")'
            )
        clock = self._metric if self._needs_validation else "epoch" if by_epoch else "step"
        # Its saved state would silently replace any new settings.
        settings = _settings_in(scheduler.state_dict())
        self._description = f"{type(scheduler).__name__} by {clock} with {settings}"

    def after_train_iter(self, runner: "Runner") -> None:
        if not self._needs_validation and (not self._by_epoch or self.end_of_epoch(runner)):
            self.scheduler.step()

    def after_val_epoch(self, runner: "Runner") -> None:
        if self._needs_validation and not runner.is_extra_validation:
            values = runner.epoch_outputs["log_vars"]
            self.scheduler.step(
                values[check.one_of("the scheduler's metric", self._metric, values)]
            )

    def state_dict(self) -> Any:
        return self.scheduler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.scheduler.load_state_dict(state)


def _settings_in(state: Any) -> str:
    if isinstance(state, Mapping):
        own = [key for key in state if str(key)[0] != "_" or key in ("_schedulers", "_milestones")]
        return "{" + ", ".join(f"{key}: {_settings_in(state[key])}" for key in own) + "}"
    if isinstance(state, list | tuple):
        return "[" + ", ".join(dict.fromkeys(map(_settings_in, state))) + "]"
    return str(state) if isinstance(state, int | float | str | None) else type(state).__name__
