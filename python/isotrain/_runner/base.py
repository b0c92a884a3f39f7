"""A run from its start to its end or interruption: all of it but the training step.

The core says what comes next, and this does it. `Run` and the runner's `Loop` add the step.
`crates/isotrain/src/runner/session.rs` is the same in Rust.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from .. import _native
from .._base.context import follow_torch, keeping_generators
from .._base.errors import Error
from .._data.batches import ShardBatch, ShardedBatch
from .._data.feed import Feed
from .._distributed.job import ending_the_job_on_error
from .._native import Summary
from .._parallel.evaluation import Evaluation
from .._parallel.metrics import Metrics
from .._parallel.settings import Phase
from .._parallel.wrapper import DataParallel
from .checkpoints import Checkpoints
from .controlled import ControlledRun
from .plan import RunOptions
from .signals import stopping_on_signals
from .tracing import Tracer, show_step

if TYPE_CHECKING:
    from typing_extensions import Self


class BaseRun(ControlledRun):
    def __init__(self, net: DataParallel, options: RunOptions) -> None:
        super().__init__(net, options)
        self._scope: AbstractContextManager[None] | None = None
        self._has_begun = self._is_in_epoch = self._has_left = self._has_abandoned = False
        self._has_batches = False
        self._trial = _native.Trial.current()
        """If `isotrain verify` or `--check` has started the script."""
        self._digests: list[tuple[int, int, list[int]]] = []
        """In an elastic run, those of all shards' batches."""
        self._loaded_for = 0
        """The generation of ranks that the batches are for."""

    def __enter__(self) -> "Self":
        if self._scope or self._net._is_in_run:
            raise Error("a run is entered once, and a model is in one at a time: make a new one")
        self._scope = self._running()
        self._scope.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        assert self._scope
        self._scope.__exit__(kind, error, trace)

    @contextmanager
    def _running(self) -> Iterator[None]:
        net, options = self._net, self._options
        with ExitStack() as stack:
            stack.enter_context(keeping_generators())
            stack.enter_context(ending_the_job_on_error())
            self._prepare(stack)
            self._split_optimizers()
            feeds = {"train": self._train} | {f"val.{name}": own for name, own in self._val.items()}
            for feed in feeds.values():
                stack.enter_context(feed.source.reading(is_watched=True))
                stack.enter_context(closing(feed))
            if options.work_dir:
                stack.enter_context(stopping_on_signals())
            plan = self._plan(stack)
            self._hooks.sort(key=lambda hook: hook.priority)
            self._before_logs = sum(hook.priority <= _native.LOGS_PRIORITY for hook in self._hooks)
            self._checkpoints = (
                Checkpoints(net, self._modes, options.work_dir, feeds, self._updates, self._hooks)
                if options.work_dir
                else None
            )
            self._job.agree("runs", {feed.name: feed.source.describe() for feed in feeds.values()})
            for feed in feeds.values():
                feed.source.compare_ranks(feed.name)
            if self._trial and self._trial.traces:
                stack.enter_context(Tracer(self._replica, self._trial.traces).watching())
            with self._controlled(plan):
                self._start()
                self._become_elastic()
                yield
                self._finish()

    def epochs(self) -> Iterator[int]:
        """Yields the numbers of the epochs that are left, from 0.

        A resume may begin within the first. Go through them once, within the `with` block.

        Raises:
            Interrupted: A signal or the time limit has ended the run, which has been saved.
        """
        if not self._net._is_in_run or self._has_begun:
            raise Error("a run's epochs are gone through once, within its `with` block")
        self._has_begun = True
        self._agree_on_stopping(False)
        self._control.start_clock()
        while self._advance():
            self._begin_epoch()
            yield self._progress.data_position()[0]
            self._end_epoch()
        self._leave()

    def batches(self) -> Iterator[ShardedBatch]:
        """Yields what is left of the epoch's batches, or outside `epochs` of the whole run's.

        Give each to `DataParallel.train_step`. Between two of them, the run logs, saves, and stops
        if a signal has asked it to.

        Raises:
            Interrupted: A signal or the time limit has ended the run, which has been saved.
        """
        if not self._is_in_epoch:
            for _ in self.epochs():
                yield from self.batches()
            return
        if self._has_batches:
            raise Error("an epoch's batches are gone through once")
        self._has_batches = True
        while batch := self._begin_step():
            yield batch
            if self._net._phases is None:
                # A validation has ended the step, and a rank may have asked to stop since.
                self._agree_on_stopping(True)
            self._end_step()
            if self._progress.ends_epoch():
                return
            if not self._advance():
                if not self._progress.is_over():
                    self._leave()
                self._ends_epoch = False
                return

    def _advance(self) -> bool:
        """Saves and validates as far as that is due. Returns whether a training step comes next."""
        control = self._control
        while (action := control.next(self._has_queued_step())) not in ("train", "leave"):
            if action == "validate":
                self._validate(self._val, self._metrics, may_abandon=True)
                continue
            if action == "regroup" and self._elastic:
                self._elastic.pause_for_other_ranks()
            elif self._checkpoints:
                self._surviving(self._checkpoints.save, control)
            self._agree_on_stopping(False)
        return action == "train"

    def _has_queued_step(self) -> bool:
        return False

    def _begin_epoch(self) -> None:
        self._is_in_epoch = self._ends_epoch = True
        self._has_batches = self._has_run_out = False
        self._seed_before_step()
        self._is_seeded = self._progress.begin_epoch_if_due()
        if self._is_seeded:
            self._call("before_train_epoch")

    def _seed_before_step(self) -> None:
        self._replica.device.seed(self._replica.control.seed_before(training=True))

    def _begin_step(self) -> ShardedBatch | None:
        progress, asked = self._progress, time.perf_counter()
        epoch, step = progress.data_position()
        batch = self._surviving(self._load_batch)
        self._data_seconds = time.perf_counter() - asked
        if batch is None:
            if not step:
                raise Error(
                    f"the training data has no batch in epoch {epoch}\nhint: with drop_last, every"
                    " shard needs a whole one; and a stream must start again in each epoch"
                )
            self._has_run_out = True
            self._replica.go_to(self._replica.control.step)
            follow_torch(again=True)
            return None
        if not self._is_seeded:
            self._seed_before_step()
        self._is_seeded = False
        if self._checkpoints:
            self._checkpoints.model.weights.forget_best()
        self._net._phases = []
        if self._trial:
            show_step(self._trial, self._replica, batch._shards)
        self._call("before_train_step")
        return batch

    def _load_batch(self) -> ShardedBatch | None:
        """That of the coming step, for this rank's present shards."""
        if batch := self._train.next(*self._progress.data_position()):
            self._unreadable = self._progress.gather_unreadable(self._job, batch._unreadable)
            if self._options.fingerprints:
                batch._shards = [part.with_digest(self._replica.device) for part in batch._shards]
            if self._elastic:
                self._digests = self._control.share_batches(_digests_of(batch._shards))
            self._shards, self._loaded_for = batch._shards, self._job.generation
        return batch

    def _train_phase(self, phase: Phase, is_batch_changed: bool = False) -> Summary:
        """It loads the batch again if the ranks have changed."""
        if self._loaded_for != self._job.generation:
            if is_batch_changed:
                self._job.start_again("an earlier phase of the step has changed its batch")
            self._load_batch()
        return self._replica.train(phase, self._shards)

    def _end_step(self) -> None:
        phases, self._net._phases = self._net._phases, None
        if phases is None:
            return
        self._progress.count_step()
        self._replica.go_to(self._replica.control.step + 1)
        self._record(phases)
        self._surviving(self._control.end_step, self._data_seconds)
        self._replica.unused.report(at_once=False)
        if self._checkpoints and self._replica.control.step == 1:
            self._checkpoints.check_optimizers()
        if self._control.compares_weights(self._replica.control):
            self._surviving(self._replica.check_ranks_are_equal)
        self._call("after_train_step")
        self._agree_on_stopping(True)

    def _record(self, phases: list[tuple[str, Summary]]) -> None:
        by_name: dict[str, Summary] = {}
        for name, summary in phases:
            by_name.setdefault(name, Summary()).absorb(summary)
        whole = Summary.of_phases(list(by_name.items())) if phases else Summary()
        shards, self._shards = self._shards, []
        self._record_step(whole, self._unreadable, shards)

    def _record_step(self, values: Summary, unreadable: int, shards: list[ShardBatch]) -> None:
        """Records a training step's values, and takes its fingerprint."""
        self._progress.record(values, unreadable)
        digests = self._digests if self._elastic else _digests_of(shards)
        self._control.take_fingerprint(self._replica.control, digests)

    def _end_epoch(self) -> None:
        self._end_step()
        self._agree_on_stopping(False)
        self._is_in_epoch, progress = False, self._progress
        # A run that is made longer goes on within the epoch that its last step was in.
        if self._has_open_epochs and (self._has_run_out or not progress.is_over()):
            if self._options.max_iters and not progress.data_position()[1]:
                raise Error("an epoch has gone by without a batch, so max_iters would never come")
            self._control.end_epoch()
        if self._ends_epoch:
            self._replica.unused.report(at_once=True)
            self._call("after_train_epoch")
            self._agree_on_stopping(True)

    def _validate(self, feeds: dict[str, Feed], metrics: Metrics, may_abandon: bool) -> None:
        control, progress, replica = self._control, self._progress, self._replica
        lengths = [feed.source.length for feed in feeds.values()]
        control.begin_validation(0 if None in lengths else sum(filter(None, lengths)))
        replica.device.seed(replica.control.seed_before(training=False))
        self._val_set = next(iter(feeds))
        self._call("before_val_epoch")
        evaluation, best = Evaluation(replica, metrics), progress.best()
        with ExitStack() as stack:
            for hook in self._hooks:
                stack.enter_context(hook.validating())
            for name, feed in feeds.items():
                self._val_set = name
                stack.enter_context(closing(feed))
                if not self._validate_set(feed, evaluation, may_abandon):
                    self._has_abandoned = True
                    replica.go_to(replica.control.step)
                    return
            self._surviving(control.score, replica.control, evaluation.scores)
            is_swapped = self._may_swap_weights or any(hook.swaps_weights for hook in self._hooks)
            if self._checkpoints and is_swapped and progress.best() != best:
                control.wait_for_writer()
                self._surviving(self._checkpoints.model.weights.keep_as_best, replica.control.step)
        self._call("after_val_epoch")
        replica.go_to(replica.control.step)
        self._surviving(control.end_validation)

    def _validate_set(self, feed: Feed, evaluation: Evaluation, may_abandon: bool) -> bool:
        """Returns False if a signal has ended the validation."""
        progress, name = self._progress, self._val_set
        loaded: dict[tuple[int, int], tuple[ShardedBatch | None, int]] = {}

        def load(step: int) -> tuple[ShardedBatch | None, int]:
            """Also returns the unreadable samples. It loads again if the ranks have changed."""
            if (key := (step, self._job.generation)) not in loaded:
                loaded.clear()
                batch = feed.next(0, step)
                unreadable = (
                    progress.gather_unreadable(self._job, batch._unreadable) if batch else 0
                )
                loaded[key] = batch, unreadable
            return loaded[key]

        def validate(step: int) -> Summary:
            batch, _ = load(step)
            assert batch
            return evaluation.add(name, batch)

        feed.rewind()
        for step in itertools.count():
            batch, unreadable = self._surviving(load, step)
            if not batch:
                break
            if may_abandon and self._surviving(self._control.abandons_validation):
                return False
            self._call("before_val_step")
            summary = self._surviving(validate, step)
            progress.count_step()
            progress.record(summary, unreadable)
            self._call("after_val_step")
        follow_torch()
        self._surviving(evaluation.end_set, name)
        return True

    def _finish(self) -> None:
        """The script has left the `with` block, maybe before its loop had ended."""
        if self._has_begun and not self._has_left:
            self._end_step()
            self._agree_on_stopping(False)
            if not self._progress.is_over():
                self._progress.stop()
            if self._is_in_epoch:
                self._end_epoch()
            self._advance()
            self._leave()
        self._control.wait_for_writer()

    def _leave(self) -> None:
        """Raises `Interrupted` if the run has not reached its end."""
        self._has_left, work_dir = True, self._options.work_dir
        if self._control.ends_trial():
            # What the script does after its run would overwrite the real one's results.
            raise SystemExit
        if not work_dir:
            self._surviving(self._replica.check_ranks_are_equal)
        elif self._has_abandoned and self._may_swap_weights:
            self._surviving(self._export_newest)
        else:
            self._surviving(self._replica.save, str(Path(work_dir, _native.WEIGHTS_FILE)))
        self._control.leave()
        self._elastic = None
        self._call("after_run")

    def _export_newest(self) -> None:
        self._control.export_newest()
        self._job.barrier()


def _digests_of(shards: list[ShardBatch]) -> list[tuple[int, int, list[int]]]:
    return [(own.shard, own.digest.read(), own.indices) for own in shards if own.digest]
