"""The training loop, from one call of `run` to the run's end or interruption.

The core says what comes next, and this does it. `crates/isotrain/src/runner/session.rs` is the same
loop in Rust.
"""

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from .. import _native
from .._base.context import follow_torch
from .._base.errors import NonFiniteError
from .._data.batches import ShardedBatch, Steps
from .._data.source import Source
from .._device.device import PendingValues
from .._native import Summary
from .._optim.updates import Update
from .._parallel.metrics import OnBatches
from .._parallel.modes import Modes
from .._parallel.replica import PendingPhase, Replica
from .hook_adapter import HookAdapter
from .hooks import LoopHook
from .model_state import ModelState
from .plan import RunPlan


@dataclass(frozen=True)
class QueuedStep:
    """A training step that has been queued on the device, and whose values have not been read."""

    phases: list[tuple[PendingPhase, PendingValues | None]]
    """Each with its gradient's norm, if that is limited."""
    unreadable: int


class Loop:
    def __init__(
        self,
        replica: Replica,
        modes: Modes,
        updates: list[Update],
        hooks: list[LoopHook],
        metrics: list[OnBatches],
        progress: _native.Progress,
        plan: RunPlan,
    ) -> None:
        """Takes the run's folder. `run` must follow."""
        self.replica, self.updates = replica, updates
        self.metrics, self.progress = metrics, progress
        self.job, self.work_dir = replica.group.job, plan.options.work_dir
        self.modes, self.model_state = modes, ModelState(replica, modes)
        if self.work_dir:
            self.model_state.check()
        self.hooks = sorted(hooks, key=lambda hook: hook.priority)
        self._before_logs = sum(hook.priority <= _native.LOGS_PRIORITY for hook in hooks)
        self.control, self._checkpoint = _native.RunControl.begin(plan, progress, replica.control)
        self._runs_ahead = False
        self._queued: QueuedStep | None = None

    def run(self, train: Source, val: Source | None, max_steps: int) -> None:
        try:
            is_resumed = self._resume()
            self._call("before_run")
            if is_resumed:
                self._set_up_again(train, val)
            self._train_to_the_end(train, val, max_steps)
        except NonFiniteError:
            # All ranks find this one together, so the others can wait for the last checkpoint.
            self.control.wait_for_writer()
            self.job.barrier()
            raise
        finally:
            # An error must not cut short the checkpoint that came before it, or be hidden by it.
            with suppress(OSError, RuntimeError):
                self.control.wait_for_writer()
            self.control.close()
            self.replica.stop_running_ahead()
            self.replica.turns.ranks_may_differ = True

    def _train_to_the_end(self, train: Source, val: Source | None, max_steps: int) -> None:
        control, replica = self.control, self.replica
        waits = any(hook.waits_for_steps for hook in self.hooks)
        self._runs_ahead = control.on_all_ranks(replica.can_run_ahead and not waits)
        is_users = any(isinstance(hook, HookAdapter) for hook in self.hooks) or bool(self.metrics)
        runs_users_code = not control.on_all_ranks(not is_users)
        control.agree_on_stopping(False)
        with closing(self._batches(train, (replica.control.step, max_steps))) as batches:
            control.start_clock()
            while (action := control.next(self._queued is not None)) != "leave":
                if action == "train":
                    self._train_step(batches)
                    replica.turns.ranks_may_differ = runs_users_code
                elif action == "save":
                    self._save()
                    control.agree_on_stopping(False)
                elif val:
                    self._validate(val)
        self._leave()

    def _train_step(self, batches: Steps) -> None:
        control, progress, replica = self.control, self.progress, self.replica
        replica.device.seed(replica.control.seed_before(training=True))
        if progress.begin_epoch_if_due():
            self._call("before_train_epoch")
        asked = time.perf_counter()
        batch = next(batches)
        data_seconds = time.perf_counter() - asked
        unreadable = progress.gather_unreadable(self.job, batch._unreadable)
        self._call("before_train_step")

        if self._runs_ahead:
            self._queue_step(batch, unreadable)
        else:
            phases = []
            for update in self.updates:
                summary = replica.train(update.phase, batch._shards)
                if not summary.is_skipped and (norm := update.apply(replica)) is not None:
                    summary.set("grad_norm", float(norm))
                phases.append((update.phase.name, summary))
            self._count_step()
            progress.record(Summary.of_phases(phases), unreadable)

        control.end_step(data_seconds)
        self._call("after_train_step")
        control.agree_on_stopping(True)
        if progress.ends_epoch():
            self._read_queued()
            self._call("after_train_epoch")
            control.agree_on_stopping(True)

    def _queue_step(self, batch: ShardedBatch, unreadable: int) -> None:
        """Queues this step on the device, and only then reads the last one's values."""
        replica, phases = self.replica, []
        for update in self.updates:
            pending = replica.train_ahead(update.phase, batch._shards)
            norm = update.apply(replica)
            phases.append(
                (pending, None if norm is None else PendingValues([norm], replica.device))
            )
        self._count_step()
        self._read_queued()
        self._queued = QueuedStep(phases, unreadable)
        if self.control.needs_values_now():
            self._read_queued()

    def _read_queued(self) -> None:
        step, self._queued = self._queued, None
        if step:
            phases = []
            for pending, norm in step.phases:
                summary = self.replica.check(pending)
                if norm:
                    summary.set("grad_norm", norm.read()[0])
                phases.append((pending.phase.name, summary))
            self.progress.record(Summary.of_phases(phases), step.unreadable)

    def _count_step(self) -> None:
        self.progress.count_step()
        self.replica.go_to(self.replica.control.step + 1)

    def _validate(self, val: Source) -> None:
        control, progress, replica = self.control, self.progress, self.replica
        outputs: list[dict[str, Tensor]] = []
        control.begin_validation(val.loading.steps_per_epoch)
        replica.device.seed(replica.control.seed_before(training=False))
        self._call("before_val_epoch")
        with closing(self._batches(val, val.loading.steps_of_epoch(0))) as batches:
            for batch in batches:
                unreadable = progress.gather_unreadable(self.job, batch._unreadable)
                if control.abandons_validation():
                    replica.go_to(replica.control.step)
                    return
                self._call("before_val_step")
                summary = replica.validate(batch._shards, outputs if self.metrics else None)
                progress.count_step()
                progress.record(summary, unreadable)
                self._call("after_val_step")
        progress.epoch_summary().require_samples()
        follow_torch()
        metrics = self.metrics if self.job.rank == 0 else []
        control.score(replica.control, [pair for metric in metrics for pair in metric(outputs)])
        self._call("after_val_epoch")
        replica.go_to(replica.control.step)
        control.end_validation()

    def _save(self) -> None:
        """Rank 0 copies the state, and a thread of the core writes it."""
        replica, is_master = self.replica, self.job.rank == 0
        checkpoint = self.control.begin_save(replica.control, self.model_state.weights())
        self.model_state.save(checkpoint)
        for update in self.updates if is_master else []:
            checkpoint.put_optimizer(update.current(), update.save())
        for hook in self.hooks:
            hook.save(checkpoint)
        self.control.end_save(checkpoint, self.model_state.buffer_names())

    def _resume(self) -> bool:
        """Returns false if the run starts anew."""
        checkpoint, self._checkpoint = self._checkpoint, None
        self.replica.go_to(self.replica.control.step)
        if not checkpoint:
            return False
        for index, update in enumerate(self.updates):
            update.load(*checkpoint.take_optimizer(index, update.phase.name))
        self.model_state.load(checkpoint)
        for hook in self.hooks:
            hook.load(checkpoint)
        self.control.finish_resume()
        return True

    def _set_up_again(self, train: Source, val: Source | None) -> None:
        """Has a resumed model repeat its lazy set-up, in passes that count for nothing."""
        replica, step = self.replica, self.replica.control.step

        def rehearse_training() -> None:
            with closing(self._batches(train, (step, step + 1))) as batches:
                batch = next(batches)
            for update in self.updates:
                replica.rehearse(update.phase, batch._shards)

        def rehearse_validation() -> None:
            assert val
            with closing(self._batches(val, val.loading.steps_of_epoch(0))) as batches:
                batch = next(batches)
            self.modes.evaluate()
            replica.rehearse(None, batch._shards)
            self.modes.go_back()

        rehearsals = [rehearse_training, rehearse_validation] if val else [rehearse_training]
        self.model_state.finish_loading(rehearsals)
        replica.go_to(step)

    def _leave(self) -> None:
        self.control.wait_for_writer()
        if self.work_dir:
            self.replica.save(str(Path(self.work_dir, _native.WEIGHTS_FILE)))
        else:
            self.replica.check_ranks_are_equal()
        self.control.leave()
        self._call("after_run")

    def _batches(self, source: Source, steps: tuple[int, int]) -> Steps:
        replica = self.replica
        return source.batches(replica.place, steps, replica.passes.crosses_shards, replica.device)

    def _call(self, point: str) -> None:
        """Calls the hooks in their order, with the logs among them."""
        with self.replica.turns.states.noting_assignments():
            for hook in self.hooks[: self._before_logs]:
                hook.call(point)
            if point == "before_train_step":
                self.control.set_rates(
                    [(update.phase.name, update.get("lr")) for update in self.updates]
                )
            self.control.log(point)
            for hook in self.hooks[self._before_logs :]:
                hook.call(point)
