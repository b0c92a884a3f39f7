"""A runner's schedulers, torch's and the engine's, as its hooks."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch.optim import lr_scheduler

from .._base import checks as check
from .._optim.torch_adapter import Adapter
from .._optim.updates import Update
from .builtin_hooks import Scheduler
from .hooks import Hook, Priority

if TYPE_CHECKING:
    from .. import Runner


class TorchScheduler(Hook):
    """Steps one of torch's schedulers after each epoch or step.

    `ReduceLROnPlateau` is stepped after each validation, with its `metric`: by default the loss.
    """

    priority = Priority.VERY_HIGH
    waits_for_steps = False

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
        # For the run's identity, since its saved state would silently replace any new settings.
        state = _settings_in(self.state_dict())
        self._settings = {"type": type(scheduler).__name__, "by": clock, "state": state}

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
        return _without_anneal_func(self.scheduler.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self.scheduler.load_state_dict(state)


def _without_anneal_func(state: Any) -> Any:
    """In older versions of torch, `OneCycleLR`'s state has this function. Loading leaves it be."""
    if type(state) is dict:
        return {key: _without_anneal_func(state[key]) for key in state if key != "anneal_func"}
    return list(map(_without_anneal_func, state)) if type(state) is list else state


def _settings_in(state: Any) -> Any:
    """Dicts and lists of strings. A list leaves out repeats, so that it does not count groups."""
    if isinstance(state, Mapping):
        own = [key for key in state if str(key)[0] != "_" or key in ("_schedulers", "_milestones")]
        # Only older versions of torch have `verbose`, and it changes no result.
        return {f"{key}": _settings_in(state[key]) for key in own if key != "verbose"}
    if isinstance(state, list | tuple):
        return list({repr(item): item for item in map(_settings_in, state)}.values())
    return str(state) if isinstance(state, int | float | str | None) else type(state).__name__


def as_hooks(given: Any, counts_epochs: bool) -> list[Scheduler | TorchScheduler]:
    """`given` is one scheduler, a list or a dict of them, or `None`."""

    def hook(scheduler: Any) -> Scheduler | TorchScheduler:
        if isinstance(scheduler, Scheduler | TorchScheduler):
            return scheduler
        is_cyclic = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        return TorchScheduler(scheduler, by_epoch=counts_epochs and not is_cyclic)

    if given is None:
        return []
    schedulers = given.values() if isinstance(given, Mapping) else given
    return list(map(hook, schedulers if isinstance(schedulers, Iterable) else [given]))


def refuse_two_schedules(hooks: list[Any], updates: list[Update], has_lr_config: bool) -> None:
    """The engine refuses two of its own, but knows nothing of torch's."""
    phases = {hook._phase for hook in hooks if isinstance(hook, Scheduler) and hook._of == "lr"}
    torchs = [hook.scheduler for hook in hooks if isinstance(hook, TorchScheduler)]
    stepped = [getattr(scheduler, "optimizer", None) for scheduler in torchs]
    for update in updates:
        if (
            (has_lr_config or phases & {None, update.phase.name})
            and isinstance(update.optimizer, Adapter)
            and any(optimizer in stepped for optimizer in update.optimizer.optimizers.values())
        ):
            raise ValueError("the lr has two schedules, torch's and isotrain's: keep one")
