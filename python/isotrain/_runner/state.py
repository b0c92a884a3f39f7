"""What a hook can see of a run, by mmcv's names and counting."""

import time
from typing import Any, NamedTuple

from .._base import checks as check
from .._base.errors import Error
from .._data.loader import DataLoader
from .._native import Progress
from .._parallel.modes import Modes
from .._parallel.steps import as_outputs
from .._parallel.variables import Variables
from .hooks import LoopHook
from .loop import Loop


class Position(NamedTuple):
    """Where the run stood at the last of the hooks' points, in the core's counting."""

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    validates: bool = False
    is_extra_validation: bool = False
    timestamp: int = 0
    finished_epochs: int = 0


class LogBuffer:
    """The logged values of the latest 256 training steps. A hook reads `runner.log_buffer`.

    Args:
        progress: The engine's record of the run, which the runner supplies.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def average(self, n: int = 256) -> dict[str, float]:
        """Returns each value's mean over the last steps, weighted by their `num_samples`.

        Args:
            n: How many steps. At most the latest 256 count.
        """
        return dict(self._progress.recent_summary(check.whole("n", n)).values())


class RunState:
    def __init__(self) -> None:
        self._progress, self._position = Progress(0, 1, 0), Position()
        self._point = "before_run"
        self._loop: Loop | None = None
        self._has_open_epochs = False

    @property
    def mode(self) -> str:
        """`"val"` during a validation, and otherwise `"train"`."""
        return "val" if self._position.validates else "train"

    @property
    def epoch(self) -> int:
        """The finished epochs. It goes up after `after_train_epoch`."""
        position = self._position
        if "_train_" in self._point:
            return position.epoch - 1
        return position.finished_epochs

    @property
    def iter(self) -> int:
        """The finished training steps. It goes up after `after_train_iter`."""
        return self._position.step - (self._point == "after_train_step")

    @property
    def inner_iter(self) -> int:
        """The step within this training or validation epoch, from 0."""
        return max(0, self._position.step_in_epoch - self._point.startswith("after"))

    @property
    def data_loader(self) -> DataLoader:
        """The validation's loader during a validation, and otherwise the training loader."""
        if not (loop := self._loop):
            raise Error("there is no data_loader before run is called")
        is_val = self._position.validates
        first = next(iter(loop._val_loaders.values()), loop._train_loader)
        return loop._val_loaders.get(loop._val_set, first) if is_val else loop._train_loader

    @property
    def outputs(self) -> dict[str, Any]:
        """The last step's `loss`, `log_vars` and `num_samples`, over all shards, as numbers."""
        return as_outputs(self._progress.step_summary())

    @property
    def epoch_outputs(self) -> dict[str, Any]:
        """Like `outputs`, for this epoch so far. In `after_val_epoch`, it has the metrics too."""
        return as_outputs(self._progress.epoch_summary())

    @property
    def log_buffer(self) -> LogBuffer:
        """The logged values of the latest training steps."""
        return LogBuffer(self._progress)

    @property
    def is_extra_validation(self) -> bool:
        """True if this validation runs only because training has ended.

        Such a validation should not steer training, as by stepping a scheduler.
        """
        return self._position.is_extra_validation

    @property
    def timestamp(self) -> str:
        """When the run first started, in UTC. It is the same on all ranks and resumes."""
        return time.strftime("%Y%m%d_%H%M%S", time.gmtime(self._position.timestamp))

    def stop(self) -> None:
        """From a hook on any rank, ends training for good after this step."""
        self._progress.stop()


class FirstHook(LoopHook):
    """Does the runner's own part at each point, before any other hook."""

    priority = 0

    def __init__(self, state: RunState, variables: Variables, modes: Modes) -> None:
        self.state, self.variables, self.modes = state, variables, modes

    def call(self, point: str) -> None:
        follows_epoch_hooks, self.state._point = self.state._point.endswith("_epoch"), point
        progress = self.state._progress
        self.state._position = Position(*progress.position(), progress.data_position()[0])
        if "_val_" in point:
            self.modes.evaluate()
        else:
            self.modes.go_back()
        if point == "before_train_epoch":
            self.modes.train()
        if point.endswith("_epoch") or follows_epoch_hooks:
            self.variables.check_unchanged()
