"""Hooks: the base class with mmcv's methods, and what the loop needs of any hook."""

from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import TYPE_CHECKING

from .._native import Checkpoint

if TYPE_CHECKING:
    from .. import Runner


class Priority(IntEnum):
    """The order in which hooks are called. Lower numbers run first.

    Schedulers have `VERY_HIGH` (10), the log has `VERY_LOW` (90), and a `Hook` has `NORMAL` (50)
    unless it sets another.
    """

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
    """Code that a `Runner` calls on every rank. Subclass it, and override the methods you need.

    Each method gets the runner, whose properties say where the run stands. `before_iter` and the
    like serve both training and validation, unless the methods for those are overridden.

    With `state_dict` and `load_state_dict` methods, a hook's state on rank 0 is kept in
    checkpoints. A `train_iter` method makes the CPU wait for a GPU at every step. If it reads
    none of the step's values, give the hook `waits_for_steps = False`.

    Attributes:
        priority: A `Priority`, its name or a number. Lower numbers run first.

    Examples:
        >>> class Announce(isotrain.Hook):
        ...     def after_train_epoch(self, runner):
        ...         print("finished epoch", runner.epoch)
        >>> def step(model, batch):
        ...     return model(batch).square().mean()
        >>> model = torch.nn.Linear(2, 1)
        >>> loader = isotrain.DataLoader(list(torch.ones(2, 2)), batch_size=2)
        >>> sgd = isotrain.SGD(0.1)
        >>> runner = isotrain.Runner(model, sgd, step=step, max_epochs=2, hooks=[Announce()])
        >>> finished = runner.run(loader)
        finished epoch 0
        finished epoch 1
    """

    priority: int | str = Priority.NORMAL

    def before_run(self, runner: "Runner") -> None:
        """Called as the run starts, and again each time that it resumes."""

    def after_run(self, runner: "Runner") -> None:
        """Called once the run has ended. A run that is interrupted does not reach it."""

    def after_ranks_changed(self, runner: "Runner") -> None:
        """Called when a job under `--min-nproc` has lost or gained a process.

        It may come between any two other calls. The process may then have become rank 0.
        """

    def before_epoch(self, runner: "Runner") -> None:
        """Called before each epoch of training or validation."""

    def after_epoch(self, runner: "Runner") -> None:
        """Called after each epoch of training or validation."""

    def before_iter(self, runner: "Runner") -> None:
        """Called before each step of training or validation."""

    def after_iter(self, runner: "Runner") -> None:
        """Called after each step of training or validation."""

    def before_train_epoch(self, runner: "Runner") -> None:
        """Called before each training epoch. By default it calls `before_epoch`.

        A run that resumes within an epoch does not call it again.
        """
        self.before_epoch(runner)

    def after_train_epoch(self, runner: "Runner") -> None:
        """Called after each training epoch. By default it calls `after_epoch`."""
        self.after_epoch(runner)

    def before_val_epoch(self, runner: "Runner") -> None:
        """Called before each validation. By default it calls `before_epoch`."""
        self.before_epoch(runner)

    def after_val_epoch(self, runner: "Runner") -> None:
        """Called after each validation and its metrics. By default it calls `after_epoch`."""
        self.after_epoch(runner)

    def before_train_iter(self, runner: "Runner") -> None:
        """Called before each training step. By default it calls `before_iter`."""
        self.before_iter(runner)

    def after_train_iter(self, runner: "Runner") -> None:
        """Called after each training step and its update. By default it calls `after_iter`."""
        self.after_iter(runner)

    def before_val_iter(self, runner: "Runner") -> None:
        """Called before each validation step. By default it calls `before_iter`."""
        self.before_iter(runner)

    def after_val_iter(self, runner: "Runner") -> None:
        """Called after each validation step. By default it calls `after_iter`."""
        self.after_iter(runner)

    def every_n_epochs(self, runner: "Runner", n: int) -> bool:
        """Whether this epoch's number, from 1, is a multiple of `n`."""
        return n > 0 and (runner.epoch + 1) % n == 0

    def every_n_inner_iters(self, runner: "Runner", n: int) -> bool:
        """Whether this step's number within its epoch, from 1, is a multiple of `n`."""
        return n > 0 and (runner.inner_iter + 1) % n == 0

    def every_n_iters(self, runner: "Runner", n: int) -> bool:
        """Whether this step's number within the run, from 1, is a multiple of `n`."""
        return n > 0 and (runner.iter + 1) % n == 0

    def end_of_epoch(self, runner: "Runner") -> bool:
        """Whether this step is its epoch's last.

        It needs a loader with a length, which a stream's lacks.
        """
        return runner.inner_iter + 1 == len(runner.data_loader)

    def is_last_epoch(self, runner: "Runner") -> bool:
        """Whether this epoch is the last of the run's `max_epochs`."""
        return runner.epoch + 1 == runner.max_epochs

    def is_last_iter(self, runner: "Runner") -> bool:
        """Whether this step is the last of the run's `max_iters`."""
        return runner.iter + 1 == runner.max_iters


class LoopHook:
    """A hook as the loop calls it, for one run. Its points say `step` where mmcv's say `iter`."""

    priority: int = Priority.NORMAL
    waits_for_steps = False
    """True if it needs each training step's own values, so that a device cannot run ahead."""
    settings: str | None = None
    """JSON for the run's identity, if it decides the result."""

    swaps_weights = False
    """True if its `validating` gives the model other weights."""

    def validating(self) -> AbstractContextManager[None]:
        """Around a validation's batches and its score, also if a signal cuts that short."""
        return nullcontext()

    def call(self, point: str) -> None: ...
    def after_ranks_changed(self) -> None: ...
    def save(self, checkpoint: Checkpoint) -> None: ...
    def load(self, checkpoint: Checkpoint) -> None: ...
