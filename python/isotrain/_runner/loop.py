"""The runner's loop: a run whose step is the model's, followed by each optimizer's update."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from .._data.batches import ShardedBatch
from .._data.hashing import digest_of
from .._device.device import PendingValues
from .._distributed.group import all_gather_json
from .._native import Summary
from .._parallel.replica import PendingPhase
from .._parallel.wrapper import DataParallel
from .base import BaseRun
from .hook_adapter import HookAdapter
from .plan import RunOptions


@dataclass(frozen=True)
class QueuedStep:
    """A training step that has been queued on the device, and whose values have not been read."""

    phases: list[tuple[PendingPhase, PendingValues | None]]
    """Each with its gradient's norm, if that is limited."""
    unreadable: int


class Loop(BaseRun):
    def __init__(
        self, net: DataParallel, options: RunOptions, prepare: Callable[["Loop", ExitStack], None]
    ) -> None:
        super().__init__(net, options)
        self._runner_prepares = prepare
        self._val_set = ""
        self._queued: QueuedStep | None = None
        self._newest: QueuedStep | None = None

    def train(self) -> None:
        with self:
            for batch in self.batches():
                control = self._replica.control
                if self._runs_ahead and not control.skips(control.step + 1):
                    self._queue_step(batch)
                else:
                    self._train_step()
                self._replica.turns.ranks_may_differ = self._runs_users_code

    def _train_step(self) -> None:
        phases: list[tuple[str, Summary]] = []
        for update in self._updates:
            if self._elastic:
                is_changed = bool(phases) and self._is_batch_changed()
                summary = self._surviving(self._train_phase, update.phase, is_changed)
            else:
                summary = self._replica.train(update.phase, self._shards)
            if not summary.is_skipped and (norm := update.apply(self._replica)) is not None:
                summary.set("grad_norm", float(norm))
            phases.append((update.phase.name, summary))
        self._net._phases = phases

    def _is_batch_changed(self) -> bool:
        device, shards = self._replica.device, self._shards
        return any(
            own.digest and own.digest.read() != digest_of(own.data, device).read() for own in shards
        )

    def _queue_step(self, batch: ShardedBatch) -> None:
        """Queues this step on the device. Only then are the last one's values read."""
        replica, phases = self._replica, []
        for update in self._updates:
            pending = replica.train_ahead(update.phase, batch._shards)
            norm = update.apply(replica)
            phases.append(
                (pending, None if norm is None else PendingValues([norm], replica.device))
            )
        self._newest = QueuedStep(phases, self._unreadable)

    def _record(self, phases: list[tuple[str, Summary]]) -> None:
        if not self._newest:
            super()._record(phases)
            return
        self._read_queued()
        self._queued, self._newest = self._newest, None
        if self._control.needs_values_now(self._replica.control):
            self._read_queued()

    def _read_queued(self) -> Summary | None:
        step, self._queued = self._queued, None
        if not step:
            return None
        phases = []
        for pending, norm in step.phases:
            summary = self._replica.check(pending)
            if norm:
                summary.set("grad_norm", norm.read()[0])
            phases.append((pending.phase.name, summary))
        whole = Summary.of_phases(phases)
        self._record_step(whole, step.unreadable, step.phases[0][0].batches)
        return whole

    def _has_queued_step(self) -> bool:
        return self._queued is not None

    def _end_epoch(self) -> None:
        if late := self._read_queued():
            self._control.log_late(late)
        super()._end_epoch()

    def _prepare(self, stack: ExitStack) -> None:
        self._runner_prepares(self, stack)
        users = [hook for hook in self._hooks if isinstance(hook, HookAdapter)]
        acts = any(hook.acts_at_validation for hook in users)
        self._may_swap_weights = any(all_gather_json(self._job, acts))
        self._has_users_code = bool(users or self._metrics)

    def _start(self) -> None:
        control = self._control
        self._read_checkpoint()
        self._load()
        self._call("before_run")
        self._finish_loading([update.phase for update in self._updates])
        waits = any(hook.waits_for_steps for hook in self._hooks)
        self._runs_ahead = control.on_all_ranks(self._replica.can_run_ahead and not waits)
        self._runs_users_code = not control.on_all_ranks(not self._has_users_code)
