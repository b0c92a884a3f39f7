"""Computes shards again: for an audit, and to find why a phase's numbers are not finite.

The core decides who is at fault. `crates/isotrain/src/parallel/recompute.rs` is the same in Rust.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from .._base import packing
from .._data.batches import ShardBatch
from .._data.hashing import PendingDigest, digest_of
from .._distributed.group import all_gather_json
from .._native import Summary
from .passes import Passes, ShardObserver
from .settings import Phase
from .values import ShardValues


class ShardResult(NamedTuple):
    """What one shard computed. The Rust core compares these, and describes the fields."""

    shard: int
    indices: list[int]
    loss: float
    gradient: int = 0
    largest: float = 0
    parameter: str | None = None


def _result_of(passes: Passes, batch: ShardBatch, values: ShardValues) -> ShardResult:
    """While the parameters have the shard's own gradient."""
    named = zip(passes.parameters.names, passes.parameters.tensors, strict=True)
    gradients = {
        name: own.grad.to_dense() for name, own in named if own.grad is not None and own.numel()
    }
    magnitudes = {name: own.abs().max().item() for name, own in gradients.items()}
    return ShardResult(
        batch.shard,
        batch.indices,
        values.loss(),
        PendingDigest(passes.device, enumerate(gradients.values())).read(),
        max(magnitudes.values(), default=0),
        next((name for name, own in magnitudes.items() if not math.isfinite(own)), None),
    )


class _Noting(ShardObserver):
    def __init__(self, passes: Passes, shard: int | None) -> None:
        self._passes, self._shard = passes, shard

    def after(self, batch: ShardBatch, values: ShardValues) -> None:
        if batch.indices and self._shard in (None, batch.shard):
            self._passes.control.note_result(_result_of(self._passes, batch, values))


def _copies(batches: list[ShardBatch]) -> list[ShardBatch]:
    """A step may change its batch."""
    return [replace(batch, data=copy.deepcopy(batch.data)) for batch in batches]


class Recomputing:
    def __init__(self, passes: Passes, clear_gradient: Callable[[], None]) -> None:
        self._passes, self._clear_gradient = passes, clear_gradient
        self._turns, self._control, self._job = passes.turns, passes.control, passes.group.job

    def _compute(
        self, phase: Phase, batches: list[ShardBatch], any_shards: bool = False
    ) -> list[ShardResult]:
        """It leaves no trace. Every rank must call it."""
        turns, results, before = self._turns, [], self._turns.snapshot()
        by_shard = self._passes.assign_turns(batches, any_shards)
        with self._passes.training(phase, batches, None, any_shards) as run:
            for shard in turns.local:
                if (values := run(shard)) and values.samples:
                    results.append(_result_of(self._passes, by_shard[shard], values))
        turns.discard_pass(before)
        self._clear_gradient()
        return results

    def _can_move_shards(self) -> bool:
        """True if any rank can compute any shard alone, since no shard has state of its own."""
        if self._job.world_size == 1 or self._passes.crosses_shards:
            return False
        return not any(all_gather_json(self._job, self._turns.states.has_own_state()))

    def _send_to_all(self, batches: list[ShardBatch], shard: int) -> Callable[[], list[ShardBatch]]:
        """Gives every rank a way to make copies of a shard's batch."""
        own = [replace(batch, digest=None) for batch in batches if batch.shard == shard]
        sent = b"".join(self._job.all_gather_bytes(packing.dumps(own) if own else b""))
        return lambda: packing.loads(sent) if sent else []

    @contextmanager
    def auditing(self, phase: Phase, batches: list[ShardBatch]) -> Iterator[None]:
        """Around a phase's own pass. If an audit is due, it fails unless the results agree."""
        if not (audit := self._control.audit()):
            yield
            return
        (shard, rank), moves, passes = audit, self._can_move_shards(), self._passes
        before, kept = self._turns.snapshot(), [] if moves else _copies(batches)
        fresh = self._send_to_all(batches, shard) if moves else lambda: _copies(kept)

        def compute(is_here: bool) -> None:
            for result in self._compute(phase, fresh() if is_here else [], any_shards=moves):
                self._control.note_result(result)

        compute(is_here=not moves or rank == self._job.rank)
        passes.observers.append(noting := _Noting(passes, shard if moves else None))
        try:
            yield
        finally:
            passes.observers.remove(noting)
        if self._control.disputed_shard() is not None:
            self._turns.discard_pass(before)
            self._clear_gradient()
            compute(is_here=True)
            self._control.verdict(phase.name)

    def reject(
        self, phase: Phase, batches: list[ShardBatch], summary: Summary, has_changed: bool
    ) -> None:
        """Finds the shard or the machine at fault, so that finite steps need not look.

        `has_changed` is true if the failed pass has changed parameters.
        """
        if self._passes.manual:
            own = [ShardResult(batch.shard, batch.indices, 0) for batch in batches if batch.indices]
            self._control.reject_phase(phase.name, summary, own, None, False)
            return
        device, guest = self._passes.device, None
        is_faithful = not (has_changed or self._turns.states.has_own_state()) and all(
            batch.digest and batch.digest.read() == digest_of(batch.data, device).read()
            for batch in batches
            if batch.indices
        )
        own = self._compute(phase, batches)
        is_faithful = all(all_gather_json(self._job, is_faithful))
        if is_faithful and self._can_move_shards() and (asked := self._control.second_opinion(own)):
            fresh = self._send_to_all(batches, asked[0])
            guests = fresh() if asked[1] == self._job.rank else []
            guest = next(iter(self._compute(phase, guests, any_shards=True)), None)
        self._control.reject_phase(phase.name, summary, own, guest, is_faithful)
