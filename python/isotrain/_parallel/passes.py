"""What each shard does in a pass: a training phase, or a validation batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from .. import _native
from .._base.context import StepInfo
from .._base.errors import Error, add_note
from .._base.patching import patched
from .._data.batches import ShardBatch
from .._device.device import Device
from .._distributed.job import is_the_job
from .._distributed.link import has_torch_group
from .arrivals import Arrivals, ArrivalsOfOneShard
from .fast_kernels import decide_on_kernels, using_kernels
from .flat import Layout
from .gradients import GradientTree
from .guards import Guards
from .manual import ManualOptimization
from .outputs import encode_outputs
from .settings import AUTOCAST_DTYPES, Phase, StepSettings
from .short_batch import sparing_single_samples
from .steps import StepResult, Steps
from .turns import Turns
from .values import ShardValues


class ShardObserver:
    """Sees each shard of a training phase, while the model has that shard's state."""

    needs_whole_gradient = True
    """If not, the step may add gradients to the tree during the backward pass, and free them."""

    def before_release(self, slot: int) -> None:
        """A parameter's gradient is about to be added and freed."""

    def before(self, batch: ShardBatch) -> None:
        pass

    def after(self, batch: ShardBatch, values: ShardValues) -> None:
        """The parameters have the shard's own gradient, unless it has been freed."""


class Passes:
    def __init__(
        self,
        steps: Steps,
        turns: Turns,
        parameters: Layout,
        control: _native.StepControl,
        settings: StepSettings,
        device: Device,
    ) -> None:
        self.steps, self.turns, self.parameters = steps, turns, parameters
        self.control, self.settings, self.device = control, settings, device
        self.group, self.guards = turns.world.group, Guards(steps, turns)
        self.manual: ManualOptimization | None = None
        self.crosses_shards = False
        self.val_set: str | None = None
        self.observers: list[ShardObserver] = []
        self._arrivals: Arrivals | None = None
        model, rank = steps.variables.module, self.group.job.rank
        self._uses_kernels = decide_on_kernels(model, device.torch, settings, rank)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a runner's whole run, or one step of the script's own loop."""
        self.crosses_shards = self.would_cross_shards()
        with self.guards.around_steps(self.crosses_shards):
            yield

    def would_cross_shards(self) -> bool:
        """True if a step may call collectives. Shards without samples must then run too."""
        is_asked_for = self.settings.cross_shard or self.steps.updates_itself
        # A model that one process trains alone is no part of the script's group.
        has_group = has_torch_group() and is_the_job(self.group)
        return is_asked_for or has_group or bool(self.guards.torchs_sync_layers)

    @contextmanager
    def optimizing_manually(
        self, optimizers: Mapping[str, torch.optim.Optimizer]
    ) -> Iterator[None]:
        self.steps.module.zero_grad()
        self.manual = ManualOptimization(optimizers, self.turns, self.parameters, self.group)
        try:
            with self.manual.serving():
                yield
        finally:
            self.manual = None

    def autocast(self) -> AbstractContextManager[object]:
        dtype = AUTOCAST_DTYPES[self.settings.precision]
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    def line_up(self, batches: list[ShardBatch]) -> dict[int, ShardBatch]:
        """The batches of the shards that are to run."""
        by_shard = {batch.shard: batch for batch in batches if batch.indices or self.crosses_shards}
        for shard in by_shard.keys() - set(self.turns.local):
            raise Error(
                f"rank {self.group.job.rank} got a batch for shard {shard}, which it does not"
                " run\nhint: take the batches from this model's own `batches`"
            )
        return by_shard

    def assign_turns(self, batches: list[ShardBatch]) -> dict[int, ShardBatch]:
        """In a replay the batch may be another rank's, and takes this one's first turn."""
        if self.turns.world.is_replaying:
            return dict(zip(self.turns.local, batches, strict=False))
        return self.line_up(batches)

    @contextmanager
    def training(
        self,
        phase: Phase,
        batches: list[ShardBatch],
        tree: GradientTree | None,
    ) -> Iterator[Callable[[int], ShardValues | None]]:
        """Without a `tree` it is a trial, whose changes the caller discards."""
        by_shard, manual = self.assign_turns(batches), self.manual
        observers = self.observers if tree else []

        def work(shard: int) -> ShardValues | None:
            values, weight, batch = None, 0.0, by_shard.get(shard)
            shard = batch.shard if batch else shard
            if manual:
                manual.begin_shard(shard)
            if batch:
                for observer in observers:
                    observer.before(batch)
                with torch.enable_grad():
                    values, weight = self._train_shard(phase, batch, tree)
                for observer in observers:
                    observer.after(batch, values)
            if manual:
                manual.end_shard(shard)
            if tree:
                tree.weight = weight
            return values

        name = self.control.name_phase(phase.name)
        if manual:
            manual.begin_pass(is_rehearsal=not tree)
        with (
            self.guards.around_phase(),
            using_kernels(self._uses_kernels, self.steps.variables.module),
            sparing_single_samples(batches),
            self.turns.one_pass(
                phase.name, name, work, self.crosses_shards, self._empty(by_shard), not tree
            ) as run,
        ):
            yield run
        if manual:
            manual.end_pass()

    @contextmanager
    def adding_gradients(self, tree: GradientTree, is_early: bool) -> Iterator[None]:
        """Around the turn of the shard that the tree has begun."""
        kind = ArrivalsOfOneShard if len(self.turns.local) == 1 else Arrivals
        arrivals = kind(tree, self.parameters, [own.before_release for own in self.observers])
        with patched(self, {"_arrivals": arrivals if is_early else None}):
            yield
        arrivals.add_the_rest()

    def _train_shard(
        self, phase: Phase, batch: ShardBatch, tree: GradientTree | None
    ) -> tuple[ShardValues, float]:
        """Also returns what the shard's gradient is to be multiplied by."""
        info = self._info(batch, phase.name)
        result = self._forward(batch, info, trains=True)
        values = ShardValues(result, len(batch.indices), self.device)
        if self.manual:
            return values, 0.0
        # The backward pass starts from the loss itself, as under DDP, and the gradient is weighted
        # afterwards. Only a gradient that crosses shards must have its weight from the start.
        if self.turns.has_crossed_shards:
            counts = self.turns.world.exchange(
                "no more collectives in its forward pass", result.count
            )
            start, weight = self.control.weigh_among(counts, result.count), 1.0
        else:
            start, weight = 1.0, self.control.weigh(result.count)
        if tree:
            # With overlap, gradients are added during the backward pass.
            tree.weight = weight
        loss, scale = result.loss, start * self.control.loss_scale
        if self.turns.has_crossed_shards or self.settings.precision == "fp16":
            self._refuse_own_backward_pass()
        if loss is not None and loss.requires_grad and (weight or self.crosses_shards):
            with self._arrivals.during_backward() if self._arrivals else nullcontext():
                self.steps.backward(loss if scale == 1 else loss * scale, info)
        return values, weight

    def _refuse_own_backward_pass(self) -> None:
        """A gradient that the step has left would lack a factor that the loss may get."""
        for name, parameter in zip(self.parameters.names, self.parameters.tensors, strict=True):
            if parameter.grad is not None and parameter.grad.to_dense().any():
                raise Error(
                    f"the step has left a gradient in `{name}`, but the engine runs the backward"
                    " pass\nhint: return the whole loss, and call no backward(). For a gradient"
                    " that the step itself needs, use torch.autograd.grad, or zero_grad() after it"
                )

    @contextmanager
    def validation(
        self, batches: list[ShardBatch], outputs: dict[int, bytes] | None, is_trial: bool = False
    ) -> Iterator[Callable[[int], ShardValues | None]]:
        by_shard = self.line_up(batches)

        def work(shard: int) -> ShardValues | None:
            if not (batch := by_shard.get(shard)):
                return None
            with torch.no_grad():
                result = self._forward(batch, self._info(batch, "val"), trains=False)
            if outputs is not None and batch.indices:
                # Encoded at once, since an output may be a view of a buffer, or of reused memory.
                outputs[shard] = encode_outputs(result.outputs, len(batch.indices))
            return ShardValues(result, len(batch.indices), self.device)

        name = f"the validation after step {self.control.step}"
        with (
            using_kernels(self._uses_kernels, self.steps.variables.module),
            self.turns.one_pass(
                "val", name, work, self.crosses_shards, self._empty(by_shard), is_trial
            ) as run,
        ):
            yield run

    def _empty(self, by_shard: dict[int, ShardBatch]) -> set[int]:
        return {shard for shard, batch in by_shard.items() if not batch.indices}

    def _info(self, batch: ShardBatch, phase: str) -> StepInfo:
        step, samples = self.control.step, len(batch.indices)
        val_set = self.val_set if phase == "val" else None
        return StepInfo(step=step, phase=phase, shard=batch.shard, samples=samples, val_set=val_set)

    def _forward(self, batch: ShardBatch, info: StepInfo, trains: bool) -> StepResult:
        # Another library's collectives may not take an empty batch, so those keep the placeholder.
        if not batch.indices and self.settings.cross_shard:
            batch = batch.emptied(self.settings.dim)
        data = batch.on_device(self.device)
        self.device.seed(self.control.shard_seed(batch.shard, trains))
        try:
            with self.autocast():
                return self.steps.run(data, trains, info)
        except Exception as error:
            if not batch.indices:
                add_note(
                    error,
                    f"shard {batch.shard} has no samples in this batch, and ran only to join the"
                    " others' collectives\nhint: give the training loader drop_last=True. In"
                    " validation, the step must accept an empty batch",
                )
            raise
