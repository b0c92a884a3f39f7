"""Gives a run a source's batches by position, and keeps up with what the script changes in it."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from .._distributed.job import warn
from .._state.tracker import Encoded, name_of
from .batches import ShardedBatch, Steps
from .source import Source, first_difference

# After so many restarts within one epoch, the user learns what they cost.
MANY_RESTARTS = 4


class Feed:
    def __init__(self, source: Source, name: str, last_step: int | None = None) -> None:
        """With the run's `last_step`, it reads ahead across the ends of epochs."""
        self.source, self.name = source, name
        self._last_step = last_step if source.spans_epochs else None
        self._steps: Steps | None = None
        self._position: tuple[int, int] | None = None
        # The workers lack a change.
        self._is_stale = False
        self._has_written_arrays = self._is_outdated = False
        self._restarts = 0
        self._warned: set[str] = set()
        # What the script had changed when the epoch began, and what is left of a resume.
        self._at_start: Encoded = {}
        self._pending: Encoded | None = None
        self._samples = list(source.findings.samples.items())
        self._tracker = source.tracker
        # The ranks for which the source has been dealt its shards. A newcomer's has not been.
        self._generation: int | None = source.consumer.job.generation
        self._asked: tuple[int, int] | None = None
        # The source's state, if no batch has been loaded since it was saved or handed over.
        self._order_state: dict[str, Any] | None = None

    def next(self, epoch: int, step: int) -> ShardedBatch | None:
        """`None` at the epoch's end. Every rank must call it."""
        source, self._order_state = self.source, None
        is_repeated, self._asked = self._asked == (epoch, step), (epoch, step)
        if self._have_ranks_changed():
            self._deal(epoch, step, is_repeated or step > 0)
        if not is_repeated:
            self._take_in_changes(step)
        if self._pending is not None and not source.is_sequential:
            source.go_to(epoch, step)
            self._apply_pending()
        if self._is_stale and source.pool and not (step and self._steps and source.is_sequential):
            self._is_stale = False
            if source.pool.count:
                self.close()
                source.pool.restart()
        if not self._steps or self._position != (epoch, step):
            self.close()
            self._steps = source.batches(epoch, step, self._last_step)
        batch = next(self._steps, None)
        ends_epoch = self._last_step and step + 1 == source.length
        self._position = (
            None if batch is None else (epoch + 1, 0) if ends_epoch else (epoch, step + 1)
        )
        if self._tracker:
            if not source.pool or not source.pool.count:
                self._tracker.look(by_script=False)
            self._apply_pending()
        return batch

    def _have_ranks_changed(self) -> bool:
        return self._generation != self.source.consumer.job.generation

    def _deal(self, epoch: int, step: int, repeats: bool) -> None:
        job = self.source.consumer.job
        if step and self._restarts and self.source.is_sequential:
            job.start_again(f"the {self.name} has been changed within this epoch")
        self.close()
        self.source.deal(epoch, step, repeats)
        self._generation = job.generation

    def join(self, epoch: int, step: int) -> None:
        """A newcomer does alone what the other ranks did as the epoch began."""
        self._generation = None
        if step:
            self.source.go_to(epoch, step)

    def rewind(self) -> None:
        """Before a validation, whose position begins at 0 again."""
        self.close()
        self._asked = None

    def _apply_pending(self) -> None:
        if self._tracker and self._pending is not None:
            self._is_stale |= self._tracker.apply(self._pending)
            self._pending = None

    @property
    def _needs_epochs_start(self) -> bool:
        """True if a resume within an epoch first needs the objects as that began."""
        return self.source.is_sequential or self.source.draws_order

    def whole_pass(self) -> Iterator[ShardedBatch]:
        """A validation's batches."""
        self.rewind()
        steps = itertools.count()
        while batch := self.next(0, next(steps)):
            yield batch

    def _take_in_changes(self, step: int, thoroughly: bool = False) -> None:
        source, tracker = self.source, self._tracker
        if not tracker or not source.pool:
            return
        changed = tracker.look(by_script=True, thoroughly=self._has_written_arrays or not step)
        # Only workers can miss a write into a large array, and looking for one takes time.
        is_read_ahead = source.pool.count and not source.is_sequential
        if step and (thoroughly or (is_read_ahead and step.bit_count() == 1)):
            written = tracker.look(by_script=True, thoroughly=True)
            changed += written
            if written and is_read_ahead and self._is_within_epoch():
                self._has_written_arrays = True
                if self._position and self._position[1] > 1:
                    self._warn_once(
                        f"`{name_of(written[0])}` was written to within an epoch, and the loader's"
                        " workers may have seen that late\nhint: assign a new array in its place"
                    )
        self._is_stale |= bool(changed)
        if (changed or not step) and not self._is_outdated and (problem := source.outdated()):
            self._is_outdated = True
            warn(problem)
        changed = [place for place in changed if not tracker.is_shared(place)]
        if not step:
            self._restarts = 0
            if source.consumer.saves and self._needs_epochs_start:
                self._at_start = tracker.encode()
        elif changed and self._steps and not thoroughly:
            self._restarts += 1
            if source.is_sequential:
                self._warn_once(
                    f"`{name_of(changed[0])}` was changed within an epoch, of data that each shard"
                    " reads in sequence. That is sure to take effect only from the next epoch on"
                )
            elif source.pool.count and self._restarts == MANY_RESTARTS:
                self._warn_once(
                    f"`{name_of(changed[0])}` keeps changing, and each time the loader's workers"
                    " start anew, which is slow\nhint: change it once an epoch, or in the step"
                )

    def _is_within_epoch(self) -> bool:
        return self._position is not None and self._position[1] not in (0, self.source.length)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def for_rehearsal(self) -> ShardedBatch | None:
        """The first batch of all."""
        self.close()
        with self.source.leaving_no_trace(), closing(self.source.batches(0)) as batches:
            return next(batches, None)

    def close(self) -> None:
        steps, self._steps = self._steps, None
        if steps:
            steps.close()

    def state(self) -> dict[str, Any]:
        """Every rank must call it, and rank 0's counts."""
        tracker = self._tracker
        if not tracker:
            return {}
        source = self.source
        # The state of a shard's stream comes with its last batch, which its new rank lacks.
        has_moved = self._have_ranks_changed() and source.is_sequential and source.order.training
        if has_moved and self._order_state is None and self._position and self._asked:
            self.next(*self._asked)
        self._take_in_changes(1, thoroughly=True)
        if not has_moved or self._order_state is None:
            self._order_state = source.state()
        return {
            "samples": [[index, list(own)] for index, own in self._samples],
            "changes": tracker.encode() if self._pending is None else self._pending,
            "at_start": self._at_start,
            "order": self._order_state,
        }

    def load_state(self, state: dict[str, Any], is_within_epoch: bool) -> None:
        source, tracker = self.source, self._tracker
        if not state or not tracker:
            return
        starts_earlier = self._needs_epochs_start and is_within_epoch
        is_changed_already = bool(state["changes"]) and tracker.holds(state["changes"])
        tracker.apply(state["at_start" if starts_earlier else "changes"])
        self._is_stale, self._at_start = True, state["at_start"]
        self._pending = state["changes"] if starts_earlier else None
        source.load_state(state["order"], is_within_epoch)
        self._order_state = state["order"] if source.consumer.job.is_joining else None
        if is_changed_already:
            # The objects may be those that the run has changed, as in a notebook.
            self._samples = state["samples"]
        elif (index := first_difference(state["samples"], self._samples)) is not None:
            problem = f"sample {index} of the {self.name} is another than it was"
            source.differs(problem, "seed whatever splits the data, undo the change")
