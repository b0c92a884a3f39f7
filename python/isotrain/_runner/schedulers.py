"""A runner's schedulers, other libraries' and the engine's, as its hooks."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.optim import lr_scheduler

from .._base import checks as check
from .._base.errors import count
from .._distributed.job import warn
from .._optim.torch_adapter import Adapter
from .._optim.updates import Update
from .builtin_hooks import Scheduler
from .hooks import Hook, Priority

if TYPE_CHECKING:
    from .. import Runner

# The attributes in which torch's schedulers count their own steps.
_TOTALS = "T_max", "total_steps"
_SPANS = *_TOTALS, "T_0", "total_iters", "step_size", "milestones", "_milestones"


class SchedulerSettings:
    """For the run's identity, since a saved state would silently replace any new settings."""

    def __init__(self, scheduler: Any, clock: str) -> None:
        self.scheduler, self._clock = scheduler, clock
        self._first = _settings_in(state_of_scheduler(scheduler))

    def _settings(self) -> dict[str, Any]:
        return {"type": type(self.scheduler).__name__, "by": self._clock, "state": self._first}

    def _current_settings(self) -> dict[str, Any]:
        return self._settings() | {"state": _settings_in(state_of_scheduler(self.scheduler))}


class TorchScheduler(SchedulerSettings, Hook):
    """Steps a scheduler of torch, transformers, timm or mmengine after each epoch or step.

    A `Runner` wraps its `scheduler` in one for you. Make your own to choose when it is stepped,
    or the value that it watches. One that waits for a plateau is stepped after each validation.
    timm's are told of both each step and each epoch, and choose for themselves.

    Args:
        scheduler: The scheduler, built on the runner's optimizer.
        by_epoch: Whether it is stepped after each epoch, or else after each training step.
        metric: The validation value for one that waits for a plateau. By default, the loss.

    Examples:
        >>> def step(model, batch):
        ...     return model(batch).square().mean()
        >>> model = torch.nn.Linear(2, 1)
        >>> loader = isotrain.DataLoader(list(torch.ones(2, 2)), batch_size=2)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> halving = torch.optim.lr_scheduler.StepLR(sgd, step_size=1, gamma=0.5)
        >>> scheduler = isotrain.TorchScheduler(halving, by_epoch=False)
        >>> runner = isotrain.Runner(model, sgd, step=step, max_iters=2, scheduler=scheduler)
        >>> finished = runner.run(loader)
        >>> runner.current_lr()
        [0.025]
    """

    priority = Priority.VERY_HIGH
    waits_for_steps = False

    def __init__(self, scheduler: Any, *, by_epoch: bool = True, metric: str | None = None) -> None:
        if not all(hasattr(scheduler, name) for name in ["step", "state_dict", "load_state_dict"]):
            raise check.wrong_type("scheduler", "one of torch.optim.lr_scheduler", scheduler)
        self._metric, self._is_default = metric or "loss", False
        self._is_timms = hasattr(scheduler, "step_update")
        plateau = getattr(scheduler, "lr_scheduler", None) if self._is_timms else scheduler
        self._takes_all_values = bool(getattr(scheduler, "need_val_args", False))
        is_plateau = isinstance(plateau, lr_scheduler.ReduceLROnPlateau)
        self._needs_validation = is_plateau or self._takes_all_values
        if is_plateau and getattr(plateau, "mode", "") == "max" and metric is None:
            raise ValueError(
                "the scheduler looks for a rising value, and would be given the loss\n"
                'hint: name the value, as in TorchScheduler(scheduler, metric="accuracy")'
            )
        self._takes_count = self._is_timms or (
            not self._needs_validation and _takes_count(scheduler)
        )
        super().__init__(scheduler, "")
        self._set_clock(by_epoch)

    def _set_clock(self, by_epoch: bool) -> None:
        self._by_epoch = by_epoch
        self._clock = self._metric if self._needs_validation else "epoch" if by_epoch else "step"

    def after_train_iter(self, runner: "Runner") -> None:
        """Steps the scheduler if it counts steps, or if it counts epochs and this one ends."""
        if self._is_timms:
            self.scheduler.step_update(runner.iter + 1)
        elif not self._by_epoch and not self._needs_validation:
            self.scheduler.step(*[runner.iter + 1] * self._takes_count)
        if not runner._has_open_epochs and self.end_of_epoch(runner):
            self._end_epoch(runner)

    def after_train_epoch(self, runner: "Runner") -> None:
        """Steps a scheduler that counts epochs, if the epoch's end was not known in advance."""
        if runner._has_open_epochs and runner._progress.is_between_epochs():
            self._end_epoch(runner)

    def _end_epoch(self, runner: "Runner") -> None:
        if (self._by_epoch or self._is_timms) and not self._needs_validation:
            self.scheduler.step(*[runner.epoch + 1] * self._takes_count)

    def after_val_epoch(self, runner: "Runner") -> None:
        """Steps a scheduler that waits for a plateau, with the value that it watches."""
        if not self._needs_validation or runner.is_extra_validation:
            return
        values = runner.epoch_outputs["log_vars"]
        watched = getattr(self.scheduler, "monitor", self._metric)
        if watched not in values:
            warn(
                f"after step {runner.iter}, validation has no `{watched}` for the scheduler, only"
                f" {', '.join(values)}; it is passed over"
            )
        elif self._takes_all_values:
            self.scheduler.step(values)
        else:
            self.scheduler.step(*[runner.epoch] * self._takes_count, values[watched])

    def state_dict(self) -> Any:
        """Returns the scheduler's state, for a checkpoint."""
        return state_of_scheduler(self.scheduler)

    def load_state_dict(self, state: Any) -> None:
        """Gives the scheduler the state that `state_dict` returned."""
        self.scheduler.load_state_dict(state)

    def _review_clock(
        self, stored_by_epoch: bool | None, epochs: int | None, steps: int | None
    ) -> None:
        """Where the engine chooses the clock, it keeps a stored run's and doubts an odd one."""
        if not self._is_default or self._needs_validation or self._is_timms:
            return
        own = _own_clock(self.scheduler)
        if stored_by_epoch is not None:
            self._set_clock(stored_by_epoch)
        doubt = None
        if own not in (None, self._by_epoch):
            doubt = "its library does otherwise"
        elif hasattr(self.scheduler, "by_epoch"):
            return
        elif not (epochs and steps and steps <= epochs):
            doubt = _doubt(self.scheduler, self._by_epoch, epochs, steps)
        if doubt:
            warn(
                f"the scheduler {type(self.scheduler).__name__} is stepped after each"
                f" {self._clock},"
                f" although {doubt}\nhint: give a new run isotrain.TorchScheduler(scheduler,"
                f" by_epoch={not self._by_epoch}); or by_epoch={self._by_epoch}, if this is meant"
            )


def _takes_count(scheduler: Any) -> bool:
    """True if its `step` needs the number of the epoch or step that is to come."""
    needed = [
        own.name
        for own in inspect.signature(scheduler.step).parameters.values()
        if own.default is own.empty and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
    ]
    if needed not in ([], ["epoch"], ["step"]):
        raise TypeError(
            f"the step of the scheduler {type(scheduler).__name__} needs {', '.join(needed)}\n"
            "hint: call it from a hook of your own"
        )
    return bool(needed)


def _members(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", []):
        yield from _members(inner)


def _own_clock(scheduler: Any) -> bool | None:
    """Whether it counts epochs, if it or its library says."""
    for name in ["t_in_epochs", "by_epoch"]:
        if isinstance(own := getattr(scheduler, name, None), bool):
            return own
    for member in _members(scheduler):
        functions = getattr(member, "lr_lambdas", [])
        inner = [own.func if isinstance(own, functools.partial) else own for own in functions]
        libraries = {getattr(own, "__module__", "").partition(".")[0] for own in inner}
        is_cyclic = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        if is_cyclic or libraries & {"transformers", "diffusers"}:
            return False
    return None


def _span(scheduler: Any, names: Iterable[str] = _SPANS) -> int:
    """How far it counts, or 0."""
    spans = [getattr(member, name, None) for member in _members(scheduler) for name in names]
    functions = [own for member in _members(scheduler) for own in getattr(member, "lr_lambdas", [])]
    spans += [getattr(own, "keywords", {}).get("num_training_steps") for own in functions]
    numbers = [n for own in spans for n in (own if isinstance(own, Iterable) else [own])]
    return max((number for number in numbers if isinstance(number, int)), default=0)


def doubt_length(scheduler: Any, batches: int, steps: int, epochs: int) -> None:
    """Warns of a schedule that seems sized by a loader's `batches`, not an epoch's `steps`."""

    def lengths(per_epoch: int) -> set[int]:
        # With gradients that are accumulated over some batches.
        updates = {n for k in range(1, 17) for n in (per_epoch // k, -(-per_epoch // k))}
        return {epochs * n for n in updates} | {epochs * per_epoch // k for k in range(1, 17)}

    span = _span(scheduler)
    # A warm-up or a period may have any length within the run.
    is_total = span > epochs * steps or span == _span(scheduler, _TOTALS)
    if is_total and span > epochs and span in lengths(batches) - lengths(steps):
        warn(
            f"the scheduler {type(scheduler).__name__} counts to {span}, and the run has"
            f" {count(epochs * steps, 'step')}\nhint: len(loader) counts one process's batches, so"
            " size it by the DataParallel's steps_per_epoch(loader)"
        )


def _doubt(scheduler: Any, by_epoch: bool, epochs: int | None, steps: int | None) -> str | None:
    span = _span(scheduler)
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
    if by_epoch and groups and not any(group["lr"] for group in groups):
        return "the whole first epoch then has a rate of 0"
    if by_epoch and epochs and span > epochs and (steps is None or 4 * span >= steps):
        return f"it counts to {span}, and the run has {count(epochs, 'epoch')}"
    if not by_epoch and epochs and steps and 1 < span <= epochs and 4 * span < steps:
        return f"it counts only to {span}, and the run has {count(steps, 'step')}"
    return None


def state_of_scheduler(scheduler: Any) -> Any:
    return _without_functions(scheduler.state_dict())


def _without_functions(state: Any) -> Any:
    """Older versions of torch have `OneCycleLR`'s function in its state. Loading leaves it be."""
    if type(state) is dict:
        return {key: _without_functions(state[key]) for key in state if key != "anneal_func"}
    return list(map(_without_functions, state)) if type(state) is list else state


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
        own = _own_clock(scheduler)
        made = TorchScheduler(scheduler, by_epoch=counts_epochs if own is None else own)
        made._is_default = True
        return made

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
