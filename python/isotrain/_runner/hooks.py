"""Hooks: the base class with mmcv's methods, and what the loop needs of any hook."""

from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import TYPE_CHECKING

from .._native import Checkpoint

if TYPE_CHECKING:
    from .. import Runner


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

    Under `--min-nproc`, `after_ranks_changed` may come between any two other calls. The process may
    then have become rank 0.
    """

    priority: int | str = Priority.NORMAL

    def before_run(self, runner: "Runner") -> None: ...
    def after_run(self, runner: "Runner") -> None: ...
    def after_ranks_changed(self, runner: "Runner") -> None: ...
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
        """It needs a loader with a length, which a stream's lacks."""
        return runner.inner_iter + 1 == len(runner.data_loader)

    def is_last_epoch(self, runner: "Runner") -> bool:
        return runner.epoch + 1 == runner.max_epochs

    def is_last_iter(self, runner: "Runner") -> bool:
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
