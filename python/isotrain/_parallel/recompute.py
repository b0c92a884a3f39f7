"""Computes shards again: for an audit, and to find why a phase's numbers are not finite.

The core decides who is at fault. `crates/isotrain/src/parallel/recompute.rs` is the same in Rust.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from .._base import packing
from .._base.patching import patched
from .._data.batches import ShardBatch
from .._data.hashing import PendingDigest, digest_of
from .._distributed.group import all_gather_json
from .._distributed.transcript import Replies, Transcript
from .._native import Summary
from .._state.codec import Unsavable
from .._state.moving import encode_shard, own_places, standing_in
from .._state.places import changed_places
from .passes import Passes, ShardObserver
from .settings import Phase
from .values import ShardValues
from .variables import buffer_places


class CannotMove(Exception):
    """Its text says why a shard can be computed only on its own rank. All ranks raise it."""


class ShardResult(NamedTuple):
    """What one shard computed. The Rust core compares these, and describes the fields."""

    shard: int
    indices: list[int]
    loss: float
    gradient: int = 0
    largest: float = 0
    parameter: str | None = None
    sent: Sequence[int | None] = ()


def _result_of(passes: Passes, batch: ShardBatch, values: ShardValues) -> ShardResult:
    """While the parameters have the shard's own gradient."""
    named = zip(passes.parameters.names, passes.parameters.tensors, strict=True)
    gradients = {
        name: own.grad.to_dense() for name, own in named if own.grad is not None and own.numel()
    }
    magnitudes = {name: own.abs().max().item() for name, own in gradients.items()}
    manual, transcript = passes.manual, passes.turns.world.transcript
    return ShardResult(
        batch.shard,
        batch.indices,
        values.loss(),
        manual.audited.pop(batch.shard, 0)
        if manual and manual.audited is not None
        else PendingDigest(passes.device, enumerate(gradients.values())).read(),
        max(magnitudes.values(), default=0),
        next((name for name, own in magnitudes.items() if not math.isfinite(own)), None),
        transcript.sent.pop(batch.shard, []) if transcript else [],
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
        self, phase: Phase, batches: list[ShardBatch], transcript: Transcript
    ) -> list[ShardResult]:
        """It leaves no trace. Every rank must call it."""
        passes, turns, results, before = self._passes, self._turns, [], self._turns.snapshot()
        by_turn = passes.assign_turns(batches)
        with ExitStack() as stack:
            stack.enter_context(patched(turns.world, {"transcript": transcript}))
            if passes.manual:
                stack.enter_context(passes.manual.auditing())
            with passes.training(phase, batches, None) as run:
                for turn in turns.local:
                    if (values := run(turn)) and values.samples:
                        results.append(_result_of(passes, by_turn[turn], values))
        turns.discard_pass(before)
        self._clear_gradient()
        return results

    def _raise_first(self, cause: str | None) -> None:
        if first := next(filter(None, all_gather_json(self._job, cause)), None):
            raise CannotMove(first)

    def _send_to_all(self, batches: list[ShardBatch], shard: int) -> bytes:
        """Gives every rank a shard's batch, with its values of whatever steps have changed."""
        turns, sent, cause = self._turns, b"", None
        turns.between_passes()
        by_rank = all_gather_json(self._job, own_places(turns.states))
        places = list(dict.fromkeys((path, key) for own in by_rank for path, key in own))
        if kept := self._passes.guards.kept_rank:
            cause = f"`{kept}` differs between the ranks"
        elif shard in turns.local:
            own = [replace(batch, digest=None) for batch in batches if batch.shard == shard]
            try:
                state = places and encode_shard(turns.states, shard - turns.local[0], places)
                sent = packing.dumps(([batch for batch in own if batch.indices], state))
            except (Unsavable, *packing.ERRORS) as error:
                cause = f"its batch or its state cannot be sent: {error}"
        self._raise_first(cause)
        return b"".join(self._job.all_gather_bytes(sent))

    def _visit(
        self, phase: Phase, batches: list[ShardBatch], replies: Replies, shard: int, on: int | None
    ) -> list[ShardResult]:
        """Has the rank `on` compute any shard, or without it all ranks. Every rank must call it."""
        sent, results, cause = self._send_to_all(batches, shard), [], None
        guests, state = packing.loads(sent) if on in (None, self._job.rank) else ([], None)
        turns, parameters = self._turns, self._passes.parameters.tensors
        gradients = [parameter.grad for parameter in parameters]
        turns.share_buffers()
        before = turns.snapshot() if guests else None
        try:
            with ExitStack() as stack:
                stack.enter_context(turns.repeating())
                stack.enter_context(turns.world.replaying(shard))
                if state:
                    stack.enter_context(standing_in(turns.states, state, self._passes.device.torch))
                results = self._compute(phase, guests, Transcript(replies)) if guests else []
        except Exception as error:  # noqa: BLE001
            # The shard's own rank will show whether the fault is the step's.
            reason, *_ = str(error).splitlines() or [type(error).__name__]
            cause = f"its step fails when it runs alone, as with a subgroup or `send`: {reason}"
            turns.discard_pass(before)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        self._raise_first(cause)
        return results

    def _audit(self, phase: Phase, batches: list[ShardBatch], shard: int, on: int | None) -> bool:
        """One round of an audit. Returns whether the shard has been computed on other ranks."""
        transcript, results, has_moved = Transcript(), [], False
        if self._passes.crosses_shards:
            results += self._compute(phase, _copies(batches), transcript)
        if self._job.world_size > 1:
            try:
                results += self._visit(phase, batches, transcript.replies, shard, on)
                has_moved = True
            except CannotMove as cause:
                self._control.warn_that_shards_stay(str(cause))
        if not has_moved and (self._passes.manual or not self._passes.crosses_shards):
            results += self._compute(phase, _copies(batches), Transcript())
        for result in results:
            self._control.note_result(result)
        return has_moved

    @contextmanager
    def auditing(self, phase: Phase, batches: list[ShardBatch]) -> Iterator[None]:
        """Around a phase's own pass. If an audit is due, it fails unless the results agree."""
        if not (audit := self._control.audit()):
            yield
            return
        (shard, rank), passes, turns = audit, self._passes, self._turns
        before, kept = turns.snapshot(), _copies(batches)
        audits_all = not self._audit(phase, kept, shard, rank) or passes.crosses_shards
        # A step that updates the weights itself cannot be repeated, so only trials are compared.
        if not passes.manual:
            observers = [*passes.observers, _Noting(passes, None if audits_all else shard)]
            with (
                patched(passes, {"observers": observers}),
                patched(turns.world, {"transcript": Transcript()}),
                patched(turns.changes, {"may_be_discarded": True}),
            ):
                yield
        if self._control.disputed_shard() is not None:
            turns.discard_pass(before)
            self._clear_gradient()
            self._audit(phase, kept, shard, None)
            self._control.verdict(phase.name)
        if passes.manual:
            yield

    def _has_changed_state(self) -> bool:
        """Norms' running statistics do not count, since a step that changes them reads none."""
        states, places = self._turns.states, buffer_places(self._passes.steps.variables.module)
        statistics = {id(place.get()) for place in places if place.is_statistic}
        return any(
            states.by_step.get(place, True) and id(place[0].target) not in statistics
            for place in changed_places(states)
        )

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
        device, transcript, guests = self._passes.device, Transcript(), []
        is_same_step = not (has_changed or self._has_changed_state()) and all(
            batch.digest and batch.digest.read() == digest_of(batch.data, device).read()
            for batch in batches
            if batch.indices
        )
        is_same_step = all(all_gather_json(self._job, is_same_step))
        own = self._compute(phase, _copies(batches) if is_same_step else batches, transcript)
        if (
            is_same_step
            and self._job.world_size > 1
            and (asked := self._control.second_opinion(own))
        ):
            with suppress(CannotMove):
                guests = self._visit(phase, batches, transcript.replies, *asked)
        self._control.reject_phase(phase.name, summary, own, next(iter(guests), None), is_same_step)
