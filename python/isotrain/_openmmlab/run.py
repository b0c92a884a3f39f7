"""The run of a config: what both generations' loops have in common.

Upstream's hooks decide when to validate and to write a `.pth`. The engine's checkpoints come with
each of those, and hold everything that an exact resume needs.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._base.context import Now, follow_torch
from .._base.patching import patched
from .._data.batches import ShardedBatch
from .._data.feed import Feed
from .._distributed.job import warn
from .._distributed.stand_in import keepers_of_the_rank
from .._native import CHECKPOINTS_FOLDER, Checkpoint, Summary
from .._optim.torch_adapter import Adapter
from .._optim.updates import ONLY_PHASE, Update
from .._parallel.evaluation import ONLY_SET
from .._parallel.metrics import Metrics
from .._parallel.settings import Phase
from .._parallel.wrapper import DataParallel
from .._runner.base import BaseRun
from .._runner.hook_state import names_of
from .._runner.hooks import LoopHook
from .._runner.plan import checked_options
from .._state import state_dict
from . import folder
from .hook_calls import HookCalls
from .loaders import ShardLoaders
from .options import ConfigError

FILE = "openmmlab"
# A loop by iterations has no epochs to save after.
STEPS_BETWEEN_CHECKPOINTS = 1000
PHASE = Phase(ONLY_PHASE)
PLAIN_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


@dataclass(frozen=True, kw_only=True)
class Training:
    """What upstream has built, and what the config says about training it."""

    model: nn.Module
    optimizers: Adapter
    """It is made before any checkpoint is loaded, since it notes the optimizers' settings."""
    train: ShardLoaders
    val: dict[str, ShardLoaders]
    max_epochs: int | None
    max_iters: int | None
    seed: int
    precision: str
    is_manual: bool
    """True if the model's step runs the backward pass and the optimizers itself."""
    accumulates: bool
    broadcasts_buffers: bool = False
    settings: dict[str, str]
    config_text: str
    meta: dict[str, Any]
    log_every: int


class _Parallel(DataParallel):
    """As upstream's DDP, it leaves each shard its own buffers, if anything can tell the difference.

    Swapping a buffer costs time at every collective. Training does not read batch norm's running
    statistics, so those follow shard 0's, unless a hook may want each shard's.
    """

    def __init__(self, *args: Any, hooks_see_shards: bool, **options: Any) -> None:
        self._hooks_see_shards = hooks_see_shards
        super().__init__(*args, cross_shard=True, **options)

    def _always_broadcast(self) -> list[torch.Tensor]:
        # A synchronised layer has the same statistics in all shards anyway.
        kinds = (nn.SyncBatchNorm,) + (() if self._hooks_see_shards else PLAIN_BATCH_NORMS)
        layers = [layer for layer in self.module.modules() if type(layer) in kinds]
        return [buffer for layer in layers for buffer in layer.buffers()]


class Abandoned(Exception):
    """A signal has ended a validation."""


class _Points(LoopHook):
    """Has the engine's loop call a `ConfigRun`."""

    def __init__(self, run: "ConfigRun") -> None:
        self.save, self._run = run._save_state, run  # type: ignore[method-assign]

    def call(self, point: str) -> None:
        self._run._at(point)

    def after_ranks_changed(self) -> None:
        self._run._calls.after_ranks_changed()


class ConfigRun(BaseRun):
    _epoch_start = "before_train_epoch"
    # Upstream's hooks keep their files and much of their state on rank 0, from their set-up on.
    _only_shrinks = True

    def __init__(self, training: Training, calls: HookCalls) -> None:
        placement, engine = calls.placement, calls.placement.options
        calls.choose_hooks_for_each_shard()
        net = _Parallel(
            training.model,
            placement.shards,
            seed=training.seed,
            threads=engine.threads,
            precision=training.precision,
            on_non_finite=engine.on_non_finite,
            deterministic=engine.deterministic,
            fast_kernels=engine.fast_kernels,
            broadcast_buffers=training.broadcasts_buffers,
            hooks_see_shards=bool(calls.on_each_shard),
        )
        own = {"work_dir": placement.work_dir, "keep_best": None, "progress": False}
        super().__init__(net, checked_options(vars(training) | dataclasses.asdict(engine) | own))
        self._runner, self._placement, self._training = calls.runner, placement, training
        self._calls, self._hook_states = calls, calls.states
        self._by_epoch = training.max_epochs is not None
        self._is_validation_due = False
        self._batch: dict[int, Any] = {}
        """Each of this rank's shards' data for the current step."""

    def train(self) -> None:
        with self:
            for batch in self.batches():
                self._batch = {part.shard: part.data for part in batch._shards}
                self._before_iter()
                accumulation = self._net._accumulation.around_step(PHASE.name)
                with accumulation if self._training.accumulates else nullcontext():
                    summary = self._surviving(self._train_phase, PHASE)
                self._update(summary)
                self._net._phases = [(PHASE.name, summary)]

    def _obstacle_to_going_on(self) -> str | None:
        if name := self._calls.hook_on_the_batch():
            return f"{name} works on each shard's batch"
        return super()._obstacle_to_going_on()

    @property
    def is_resuming(self) -> bool:
        """True while hooks repeat their set-up, and the model still has its initial weights."""
        return self._checkpoint is not None

    @property
    def _skips_batch(self) -> bool:
        """True in a step that `isotrain rewind` has asked to skip."""
        return self._replica.control.skips(self._replica.control.step + 1)

    def request_checkpoint(self) -> None:
        if self._net._is_in_run:
            self._progress.request_checkpoint()

    def gathering_optimizers(self) -> AbstractContextManager[None]:
        """Lets rank 0 read the whole state of a split optimizer. Every rank must enter it."""
        if Now.step and self._options.split_optimizer:
            raise ConfigError("split_optimizer cannot serve a hook that saves on each shard")
        return self._training.optimizers.showing_state(gathers=True)

    def _choose_validation(self, is_due: bool) -> None:
        self._is_validation_due = is_due
        self._progress.choose_validation(is_due)

    def _prepare(self, stack: ExitStack) -> None:
        net, training, record = self._net, self._training, self._placement.record
        if self._by_epoch:
            loader = training.train.by_epoch()
            self._start_after = record.start_epoch * len(training.train.first)
            if record.start_iter != self._start_after and self._job.rank == 0:
                warn(
                    f"{record.resumed_from} took {record.start_iter} iterations for its epochs,"
                    f" where this job takes {self._start_after}. Schedules by iteration go on from"
                    " the file's count\nhint: use its data, shards and batch size, or --load-from"
                )
        else:
            loader = training.train.by_iteration(record.start_iter, training.max_iters or 0)
            self._start_after = record.start_iter
        self._refuse_a_finished_start()
        val = {name: own.for_validation() for name, own in training.val.items()}
        self._open(loader, val, has_open_epochs=True)
        self._warn_of_ranks_in_data()
        self._progress.choose_validation(False)

        net._steps.replace(self._train_step, self._val_step)
        net._steps.serve({}, {}, training.is_manual)
        self._replica.passes.guards.is_built_among_shards = True
        self._calls.start(
            self._replica, self._shared_objects(), dict(training.optimizers.optimizers)
        )
        stack.callback(self._calls.stop)
        training.optimizers.move_state()
        self._updates = [Update(PHASE, None, training.optimizers)]
        if training.is_manual:
            optimizers = training.optimizers.optimizers
            stack.enter_context(self._replica.passes.optimizing_manually(optimizers))
        self._hooks = [_Points(self)]
        stack.enter_context(patched(net._accumulation, {"is_in_run": True}))
        stack.enter_context(net._stepping())

    def _refuse_a_finished_start(self) -> None:
        training, record = self._training, self._placement.record
        unit, reached, limit = (
            ("epoch", record.start_epoch, training.max_epochs)
            if self._by_epoch
            else ("iteration", record.start_iter, training.max_iters)
        )
        if record.resumed_from and reached >= (limit or 0):
            raise ConfigError(
                f"{record.resumed_from} is of {unit} {reached}, and the config ends at {limit}"
            )

    def _warn_of_ranks_in_data(self) -> None:
        tracker = self._train.source.tracker
        for path in keepers_of_the_rank(
            tracker.objects if tracker and self._net.shards > 1 else {}
        ):
            warn(
                f"`{path}` has kept the rank from when it was built, but a process reads for"
                " several shards\nhint: ask for the rank as each sample is read"
            )

    def _start(self) -> None:
        placement, checkpoint, training = self._placement, self._checkpoint, self._training
        if bool(checkpoint) != placement.is_resumed:
            raise ConfigError(f"{placement.work_dir} was changed while the run was starting")
        if not checkpoint:
            self._write_files()
        self._give_each_shard_its_rank()

        self._read_checkpoint()
        saved = self._read_state(checkpoint) if checkpoint else None
        self._begin_training(saved and saved["runner"])
        hooks = names_of(self._runner.hooks).items()
        saved_by_shard = self._replica.turns.states.paths
        self._hook_states.begin(
            {
                name: own
                for name, own in [*hooks, *self._steered().items()]
                if id(own) not in saved_by_shard
            },
            self._has_only_numbers,
            training.model,
            self._shared_objects(),
        )
        if saved and not (self._by_epoch and self._progress.is_between_epochs()):
            incomplete = [hook for name, hook in hooks if name in saved["hooks"]["incomplete"]]
            self._calls.call(self._epoch_start, hooks=incomplete)
        training.model.train()
        self._load()
        if saved:
            self._hook_states.load(saved["hooks"])
            self._choose_validation(saved["is_validation_due"])
            self._resume(saved["runner"])
        elif not self._by_epoch:
            self._before_epoch()
        self._call("before_run")
        self._finish_loading([PHASE])
        if checkpoint:
            # Only now is it sure that the resume is not refused.
            self._write_files()
        if self._checkpoints and not saved and placement.record.resumed_from:
            # The config's own limit on checkpoints may soon remove the one that the run began with.
            self._checkpoints.save(self._control)
        elif self._job.rank == 0:
            # A state that cannot be saved should not wait for the first checkpoint to say so.
            self._encoded_state()

    def _write_files(self) -> None:
        placement = self._placement
        if self._job.rank == 0:
            folder.remove_partial_files(placement.work_dir)
            # Made now, so that a later start can tell deleted checkpoints from none written yet.
            (placement.work_dir / CHECKPOINTS_FOLDER).mkdir(exist_ok=True)
            placement.record.write(placement.work_dir)
            with folder.replacing(placement.work_dir / placement.record.config) as partial:
                partial.write_text(self._training.config_text, encoding="utf-8")

    def _give_each_shard_its_rank(self) -> None:
        """A module that asked for its rank as it was built got the process's first shard."""
        keepers = keepers_of_the_rank(self._replica.turns.states.objects).values()

        def set_rank(shard: int) -> None:
            for owner, key in keepers:
                vars(owner)[key] = shard

        if keepers:
            self._replica.run_on_each_shard("the start", set_rank)

    def _encoded_state(self) -> dict[str, torch.Tensor]:
        placement = self._placement
        state = {
            "work_dir": str(placement.work_dir),
            "logs": folder.log_sizes(placement.work_dir, placement.record.timestamp),
            "is_validation_due": self._is_validation_due,
            "runner": self._runner_state(),
            "hooks": self._hook_states.state(),
        }
        return state_dict.encode(state, "the runner")

    def _save_state(self, checkpoint: Checkpoint) -> None:
        if self._job.rank == 0:
            checkpoint.put_tensors(FILE, self._encoded_state())

    def _read_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        work_dir = self._placement.work_dir
        saved: dict[str, Any] = state_dict.decode(checkpoint.take_tensors(FILE))
        if self._job.rank == 0:
            folder.cut_logs(work_dir, self._placement.record.timestamp, saved["logs"])
        if saved["work_dir"] != str(work_dir):
            saved = folder.with_folder_moved(saved, saved["work_dir"], str(work_dir))
        return saved

    def _at(self, point: str) -> None:
        follow_torch()
        if point == "after_train_step":
            self._choose_validation(False)
            self._after_iter()
            is_regular = self._replica.control.step % STEPS_BETWEEN_CHECKPOINTS == 0
            if is_regular and not (self._by_epoch or self._options.checkpoint_every):
                self.request_checkpoint()
        elif point == "before_train_epoch" and self._by_epoch:
            self._training.train.epoch = self._runner.epoch
            self._before_epoch()
            self._training.train.pass_on_changes()
        elif point == "after_train_epoch" and self._by_epoch:
            self._after_epoch()
        if point in ("after_train_step", "after_train_epoch", "after_val_epoch"):
            self._follow_the_limit()

    def _follow_the_limit(self) -> None:
        """A hook may stop training by lowering `max_epochs` or `max_iters`, as under upstream."""
        runner, training = self._runner, self._training
        done, limit, planned = (
            (runner.epoch, runner.max_epochs, training.max_epochs)
            if self._by_epoch
            else (runner.iter, runner.max_iters, training.max_iters)
        )
        if limit > planned:
            raise ConfigError(
                f"a hook has made the run longer, from {planned} to {limit}, which it cannot\n"
                "hint: set the length in the config. The run then goes on from its last checkpoint"
            )
        if limit < planned and done >= limit:
            self._progress.stop()

    def _validate(self, feeds: dict[str, Feed], metrics: Metrics, may_abandon: bool) -> None:
        control, replica = self._control, self._replica
        control.begin_validation(0)
        replica.device.seed(replica.control.seed_before(training=False))
        self._call("before_val_epoch")
        try:
            with replica.turns.states.noting_assignments():
                scores = self._score()
        except Abandoned:
            self._has_abandoned = True
            replica.go_to(replica.control.step)
            return
        control.score(replica.control, list(as_numbers(scores).items()))
        self._call("after_val_epoch")
        replica.go_to(replica.control.step)
        control.end_validation()

    def _val_batches(self, may_abandon: bool, name: str = ONLY_SET) -> Iterator[ShardedBatch]:
        with closing(feed := self._val[name]):
            for batch in feed.whole_pass():
                if may_abandon and self._control.abandons_validation():
                    raise Abandoned
                yield batch

    def _leave(self) -> None:
        if not self._has_abandoned and self._has_finished():
            self._end_training()
        super()._leave()

    def _has_finished(self) -> bool:
        progress = self._progress
        return progress.is_over() and (progress.is_validated() or not self._is_validation_due)

    def _train_step(self, model: Any, batch: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _val_step(self, model: Any, batch: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _shared_objects(self) -> dict[str, Any]:
        """The runner and its parts. Hooks may refer to them, and they are no hook's state."""
        raise NotImplementedError

    def _steered(self) -> dict[str, Any]:
        """Further objects whose settings hooks may change, and which are saved as a hook is."""
        return {}

    def _has_only_numbers(self, hook: object) -> bool:
        """True for a hook whose other state is the runner's."""
        raise NotImplementedError

    def _begin_training(self, saved: dict[str, Any] | None) -> None:
        """Sets the position and finishes the hooks' set-up. The weights are loaded afterwards."""
        raise NotImplementedError

    def _runner_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _resume(self, saved: dict[str, Any]) -> None:
        """Loads the rest of `_runner_state`, after the weights, the optimizers and the hooks."""
        raise NotImplementedError

    def _before_epoch(self) -> None:
        """A loop by iterations calls it once, at its start."""
        raise NotImplementedError

    def _before_iter(self) -> None:
        raise NotImplementedError

    def _update(self, summary: Summary) -> None:
        """Follows the backward pass. The parameters have the mean gradient of all shards."""
        raise NotImplementedError

    def _after_iter(self) -> None:
        raise NotImplementedError

    def _after_epoch(self) -> None:
        raise NotImplementedError

    def _score(self) -> dict[str, Any]:
        """Runs the validation that is due, and returns its metrics."""
        raise NotImplementedError

    def _end_training(self) -> None:
        raise NotImplementedError


def as_numbers(metrics: dict[str, Any]) -> dict[str, float]:
    """Without those that are no single number, such as a confusion matrix."""
    return {
        name: float(value)
        for name, value in metrics.items()
        if isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))
    }


def meta_of(classes: object) -> dict[str, Any]:
    """For the engine's checkpoints. A data set without classes may have any value there."""
    return {"CLASSES": list(map(str, classes))} if isinstance(classes, list | tuple) else {}


@contextmanager
def warning_of_lacking_parts(runner: Any, parts: list[str]) -> Iterator[None]:
    """Around upstream's `resume`, which passes over what its file lacks."""
    load = runner.load_checkpoint

    def load_and_check(path: str, *args: Any, **options: Any) -> Any:
        checkpoint = load(path, *args, **options)
        lacking = [part for part in parts if part not in checkpoint]
        if lacking and runner.rank == 0:
            warn(f"{path} has no {' and no '.join(lacking)}, which will start as in a new run")
        return checkpoint

    with patched(runner, {"load_checkpoint": load_and_check}):
        yield
