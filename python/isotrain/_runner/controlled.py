"""A run under the core's control: it takes its folder, resumes, calls hooks and survives losses."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from .. import _native
from .._base.errors import NonFiniteError
from .._data.batches import ShardBatch
from .._distributed.link import has_torch_group
from .._parallel.wrapper import DataParallel
from .checkpoints import Checkpoints
from .elastic import Elastic
from .plan import RunOptions, RunPlan
from .prepared import PreparedRun

T = TypeVar("T")


class ControlledRun(PreparedRun):
    _only_shrinks = False
    """True if no other process can take rank 0's place, or join without a new start."""

    def __init__(self, net: DataParallel, options: RunOptions) -> None:
        super().__init__(net, options)
        self._checkpoints: Checkpoints | None = None
        self._checkpoint: _native.Checkpoint | None = None
        """The one to go on from, until it has been loaded."""
        self._shards: list[ShardBatch] = []
        """This rank's batches of the current training step."""
        self._elastic: Elastic | None = None
        self._before_logs = 0
        """How many of the hooks come before the logs."""

    @contextmanager
    def _controlled(self, plan: RunPlan) -> Iterator[None]:
        """Takes the run's folder, and gives it up again."""
        replica = self._replica
        self._control, self._checkpoint = _native.RunControl.begin(
            plan, self._progress, replica.control
        )
        self._net._is_in_run = True
        try:
            if self._job.is_joining:
                replica.deal()
            yield
        except NonFiniteError:
            # All ranks find this one together, so the others can wait for the last checkpoint.
            self._control.wait_for_writer()
            self._job.barrier()
            raise
        finally:
            # An error must not cut short the checkpoint that came before it, or be hidden by it.
            with suppress(OSError, RuntimeError):
                self._control.wait_for_writer()
            self._control.close()
            self._net._is_in_run, self._net._phases, self._checkpoint = False, None, None
            self._checkpoints = self._elastic = replica.mirror = None
            self._shards = []
            replica.control.leave_run()
            replica.stop_running_ahead()
            replica.turns.ranks_may_differ = True

    def _prepare(self, stack: ExitStack) -> None:
        """Calls `_open`, and sets the updates and the hooks."""
        raise NotImplementedError

    def _start(self) -> None:
        """Calls `before_run`. `_load` and `_finish_loading` must come before the first batch."""
        raise NotImplementedError

    def _split_optimizers(self) -> None:
        if not self._options.split_optimizer:
            if any(update.is_split for update in self._updates):
                raise ValueError(
                    "optimizer has been split by an earlier run\n"
                    "hint: pass split_optimizer=True again, or make a new one"
                )
            return
        if self._replica.passes.manual:
            raise ValueError("split_optimizer is not for a step that runs its own optimizers")
        if not self._updates:
            raise ValueError("split_optimizer needs an optimizer in the run's `state`")
        for update in self._updates:
            update.split(self._replica)

    def _obstacle_to_going_on(self) -> str | None:
        """Why the ranks cannot go on from memory when one is lost."""
        passes = self._replica.passes
        causes = {
            "the script has a process group of its own": has_torch_group(),
            "the step runs its own optimizers": passes.manual,
            f"`{passes.guards.kept_rank}` differs between the ranks": passes.guards.kept_rank,
        }
        return next((cause for cause, holds in causes.items() if holds), None)

    def _become_elastic(self) -> None:
        is_newcomer, replica = self._job.is_joining, self._replica
        if is_newcomer:
            self._train.join(*self._progress.data_position())
        if self._control.become_elastic(
            replica.control, self._only_shrinks, self._obstacle_to_going_on()
        ):
            self._elastic = Elastic(
                self._control, replica, self._checkpoints, self._hooks, is_newcomer
            )
            self._elastic.begin()

    def _surviving(self, work: Callable[..., T], *args: Any) -> T:
        """For work with collectives that can be repeated after a lost rank."""
        return self._elastic.surviving(lambda: work(*args)) if self._elastic else work(*args)

    def _agree_on_stopping(self, after_step: bool) -> None:
        self._surviving(self._control.agree_on_stopping, after_step)

    def _read_checkpoint(self) -> None:
        self._replica.go_to(self._replica.control.step)
        if self._checkpoint and self._checkpoints:
            self._checkpoints.model.read(self._checkpoint, self._options.allow_new_model)

    def _load(self) -> None:
        if self._checkpoint and self._checkpoints:
            self._checkpoints.load(self._checkpoint)

    def _finish_loading(self, phases: list[Any]) -> None:
        """Has a resumed model repeat its lazy set-up, in passes that count for nothing."""
        replica, step = self._replica, self._replica.control.step
        checkpoint, self._checkpoint = self._checkpoint, None

        def rehearse_training() -> None:
            batch = self._train.for_rehearsal()
            for phase in phases if batch else []:
                replica.rehearse(phase, batch._shards if batch else [])

        def rehearse_validation() -> None:
            if batch := next(iter(self._val.values())).for_rehearsal():
                self._modes.evaluate()
                replica.rehearse(None, batch._shards)
                self._modes.go_back()

        if checkpoint and self._checkpoints:
            rehearsals = [rehearse_training, rehearse_validation][: 1 + bool(self._val)]
            self._checkpoints.finish_loading(self._progress.data_position()[1] > 0, rehearsals)
            replica.go_to(step)
            self._control.finish_resume()

    def _note_rates(self) -> None:
        self._control.set_rates([(update.phase.name, update.get("lr")) for update in self._updates])

    def _call(self, point: str) -> None:
        """Calls the hooks in their order, with the logs among them."""
        with self._replica.turns.states.noting_assignments():
            for hook in self._hooks[: self._before_logs]:
                hook.call(point)
            if point == "before_train_step":
                self._note_rates()
            self._control.log(point)
            for hook in self._hooks[self._before_logs :]:
                hook.call(point)
        if self._elastic:
            self._elastic.after_hooks(point)
