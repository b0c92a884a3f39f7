"""The data-parallel wrapper."""

import copy
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._base import checks as check
from .._base import packing
from .._base.containers import map_leaves
from .._base.context import Now, follow_torch, script_seed
from .._base.errors import Error
from .._data.batches import ShardBatch, ShardedBatch
from .._data.loader import DataLoader
from .._data.scatter import Cut, opened
from .._data.source import Consumer
from .._data.torch_loader import AnyLoader, as_loader
from .._device.choice import choose_device
from .._device.kernels import choosing_kernels
from .._distributed.averaging import average_gradients, in_one_piece
from .._distributed.group import Group, all_gather_json, settled
from .._distributed.job import ending_the_job_on_error, group_for, warn
from .._distributed.layers import name_cross_shard_layers
from .._distributed.world import World
from .._state.cells import EnginesHook
from .accumulation import Accumulation
from .evaluation import Evaluation, validation_sets
from .metrics import Metric, Metrics
from .modes import Modes
from .outputs import Outputs, by_sample
from .replica import Replica
from .settings import AUTOCAST_DTYPES, Phase, StepSettings
from .steps import Steps, as_outputs
from .variables import TRAINABLE


def check_module(name: str, module: object) -> nn.Module:
    """Takes off another library's wrapper, which would average the gradients a second time."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    return check.instance(name, module, nn.Module, "an nn.Module")


class DataParallel(nn.Module):
    """A module that all ranks train together. Wrapping gives every rank rank 0's weights.

    Each batch is cut into `shards` logical replicas, by default one a rank. With that number fixed,
    `train_step` gives the same bits on any number of ranks. The steps are the module's own
    `train_step` and `val_step`, or else the functions `step` and `val_step` of the module and a
    batch. Without a `seed`, it follows the one that rank 0 has given `torch.manual_seed`.

    `device` is a name as the command takes it. By default the module stays where it is.
    With `cross_shard`, a step may call collectives, whose world is then the shards. With
    `fast_kernels`, the steps use isotrain's CPU kernels where those are faster than torch's. The
    other keywords are the keys of a recipe's `[train]`.
    """

    def __init__(
        self,
        module: nn.Module,
        shards: int | None = None,
        *,
        step: Callable[..., Any] | None = None,
        val_step: Callable[..., Any] | None = None,
        device: str | torch.device | None = None,
        seed: int | None = None,
        threads: int = 1,
        precision: str = "full",
        on_non_finite: str = "stop",
        reduce: str = "tree",
        deterministic: bool = True,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float = 25,
        dim: int = 0,
        cross_shard: bool = False,
        distributed: bool = True,
        fast_kernels: bool = False,
    ) -> None:
        super().__init__()
        self.module = check_module("module", module)
        self.training = self.module.training
        group = group_for("DataParallel") if distributed else Group(_native.Job.single())
        self._job = group.job
        self.shards = self._job.default_shards if shards is None else check.whole("shards", shards)
        scripts = settled(self._job, "script's seed", script_seed())
        # The script's seed if that counts, which loaders without their own then take too.
        self._script_seed: int | None = scripts if seed is None else None
        settings = StepSettings(
            shards=self.shards,
            seed=check.whole("seed", scripts if seed is None else seed, 0, 2**64 - 1),
            threads=check.whole("threads", threads, 1, 1024),
            precision=check.one_of("precision", precision, AUTOCAST_DTYPES),
            on_non_finite=check.one_of("on_non_finite", on_non_finite, ["stop", "skip"]),
            reduce=check.one_of("reduce", reduce, ["tree", "native"]),
            deterministic=check.instance("deterministic", deterministic, bool),
            fast_kernels=check.instance("fast_kernels", fast_kernels, bool),
            broadcast_buffers=check.instance("broadcast_buffers", broadcast_buffers, bool),
            bucket_cap_mb=check.number("bucket_cap_mb", bucket_cap_mb, positive=True),
            dim=check.whole("dim", dim, 0),
            cross_shard=name_cross_shard_layers(self.module) or bool(cross_shard),
        )
        if device is not None:
            if not isinstance(device, str | torch.device):
                raise check.wrong_type("device", "a name such as 'cuda'", device)
            self.module.to(choose_device(str(device), self._job))
        self._steps = Steps(self.module, step, val_step)
        self.device = self._steps.variables.device
        self._replica = Replica(self._steps, group, settings, self._always_broadcast())
        self._has_gradient = self._watches_backward = self._is_averaging_queued = False
        self._averages = True
        self._is_busy = False
        self._accumulation = Accumulation(self._replica)
        self._is_in_run = False
        # Within a batch of a `Run`, the values of its phases so far.
        self._phases: list[tuple[str, _native.Summary]] | None = None

    def _always_broadcast(self) -> list[Tensor]:
        return []

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a DataParallel cannot be copied or pickled, but its `module` can")

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Around a step, a validation, or a runner's whole run."""
        if self._is_busy:
            raise Error("the wrapped model is in the middle of a step or a run")
        self._is_busy = True
        try:
            with (
                self._replica.passes.stepping(),
                ending_the_job_on_error(),
                choosing_kernels(self._replica.device, self._replica.settings.deterministic),
            ):
                yield
        finally:
            self._is_busy = False
        follow_torch()

    @property
    def iter(self) -> int:
        """The finished training steps, which seed the next. Set it when you resume a loop."""
        return self._replica.control.step

    @iter.setter
    def iter(self, finished: int) -> None:
        if self._is_busy or self._is_in_run:
            raise Error("iter cannot be set in the middle of a step or a run")
        self._replica.go_to(check.whole("iter", finished, 0))

    def _consumer(self, in_order: bool = False) -> Consumer:
        replica = self._replica
        fills, device = replica.passes.would_cross_shards(), replica.device
        return Consumer(
            job=self._job, shards=self.shards, fills=fills, device=device, in_order=in_order
        )

    def steps_per_epoch(self, loader: AnyLoader) -> int:
        """For sizing a schedule. `len` of torch's loader counts one process's batches."""
        own = copy.copy(as_loader("loader", loader, training=True))
        own._training = True
        own._source = own._make(self._consumer())
        return len(own)

    def batches(self, loader: AnyLoader, *, training: bool = True) -> Iterator[ShardedBatch]:
        """The loader's next epoch for `train_step` or `val_step`, in this rank's shards."""
        given = as_loader("loader", loader, training)
        own = given._for(training, self._consumer(), self._script_seed or 0)
        source = own._opened
        data = f"epoch {own.epoch * training} of {source.describe()}"
        first, *others = all_gather_json(self._job, data)
        for rank, theirs in enumerate(others, 1):
            if theirs != first:
                raise Error(
                    f"the ranks' data differs: rank 0 has {first}, and rank {rank} {theirs}"
                )
        source.compare_ranks("data")
        if training:
            given.epoch += 1
        else:
            own.epoch = 0
        return own._next_epoch(source)

    def _shards_of(self, batch: Any) -> list[ShardBatch]:
        """The ranks compare a global batch's size each time, and its contents on some steps."""
        if isinstance(batch, ShardedBatch):
            return batch._shards
        replica, dim = self._replica, self._replica.settings.dim
        whole = Cut(1, 0, dim)
        whole.apply(batch)
        if whole.samples is None:
            raise Error("the batch has no tensor or per-sample list to cut")
        compares_contents = replica.control.compares_batch_contents
        self._job.same_batch(whole.samples, _checksum(batch) if compares_contents else 0)
        return [
            ShardBatch(
                shard,
                list(range(*_native.even_cut(whole.samples, self.shards, shard))),
                Cut(self.shards, shard, dim).apply(batch),
            )
            for shard in range(*_native.even_cut(self.shards, replica.place.ranks, self._job.rank))
        ]

    def train_step(
        self,
        batch: Any,
        *,
        phase: str = "train",
        trains: Sequence[str] | None = None,
        last: bool = True,
    ) -> dict[str, Any]:
        """Leaves the gradient of a batch in each parameter's `grad`. Step an optimizer next.

        Until that update, or `zero_grad`, the gradients of further calls are added to it.

        `batch` is from `batches`, or else the global batch, the same on every rank. With `trains`,
        only parameters whose names start so get a gradient. A step of several phases, as a GAN's,
        ends with its `last`. It returns all shards' `loss`, `log_vars` and `num_samples`.
        """
        prefixes = None if trains is None else check.strings("trains", trains)
        own_phase = Phase(check.instance("phase", phase, str), prefixes)
        if self._is_in_run and self._phases is None:
            raise Error(
                "within a Run, train_step is for its batches, and comes before validate\n"
                "hint: take them from run.batches(), and not from the loader"
            )
        with self._stepping(), self._accumulation.around_step(phase):
            summary = self._replica.train(own_phase, self._shards_of(batch))
        if self._phases is not None:
            self._phases.append((phase, summary))
        elif last:
            self._replica.go_to(self.iter + 1)
            self._replica.unused.report(at_once=False)
            follow_torch()
        self._has_gradient = True
        return as_outputs(summary)

    def val_step(self, batch: Any) -> dict[str, Any]:
        """Like `train_step`, in evaluation mode and without gradients."""
        with self._evaluating():
            return as_outputs(self._replica.validate(self._shards_of(batch)))

    def evaluate(
        self, loader: AnyLoader | Mapping[str, AnyLoader], *, metrics: Iterable[Metric] = ()
    ) -> dict[str, float]:
        """A `Runner`'s validation, without training. All ranks get its values."""
        sets = validation_sets("loader", loader)
        scoring = Metrics(metrics)
        evaluation, summary = Evaluation(self._replica, scoring), _native.Summary()
        with self._evaluating():
            for name, own in sets.items():
                with closing(self._validation_batches(own, bool(scoring))) as batches:
                    for batch in batches:
                        summary.absorb(evaluation.add(name, batch))
                evaluation.end_set(name)
            return dict(summary.values()) | dict(evaluation.scores)

    def predict(self, loader: AnyLoader, step: Callable[..., Any] | None = None) -> list[Any]:
        """Each sample's output, once and in order, on the CPU. All ranks get the whole list.

        `step` is a function of the module and a batch. By default it is the module's
        `predict_step`, or else the `outputs` of the validation step. Its tensors, arrays and lists
        have a row or an item for each sample, within any dicts and tuples.
        """
        own, outputs = as_loader("loader", loader, training=False), list[Outputs]()
        with self._evaluating(), self._steps.predicting(step):
            with closing(self._validation_batches(own, in_order=True)) as batches:
                for batch in batches:
                    self._replica.validate(batch._shards, outputs)
            if self._job.world_size > 1:
                outputs = packing.loads(self._job.all_gather_bytes(packing.dumps(outputs))[0])
            return [row for value, samples in outputs for row in by_sample(value, samples)]

    def _validation_batches(
        self, loader: DataLoader, in_order: bool
    ) -> Generator[ShardedBatch, None, None]:
        own = loader._for(False, self._consumer(in_order))
        self._job.agree("loaders", {"validation data": own._opened.describe()})
        own._opened.compare_ranks("validation data")
        own.epoch = 0
        yield from own._next_epoch(own._opened)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = Modes(self._steps.variables.module)
        modes.evaluate()
        try:
            with self._stepping():
                yield
        finally:
            modes.go_back()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Has rank 0 write the weights as safetensors, if all ranks have the same."""
        self._steps.variables.check_unchanged()
        path, trial = check.path("path", path), _native.Trial.current()
        if trial and not Path(path).absolute().is_relative_to(trial.folder):
            warn(f"{path} is not written, since this is only a check or a replay")
        else:
            self._replica.save(path)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module on this rank's own inputs, on its device.

        As under PyTorch's DDP, a backward pass from the result averages the gradients over the
        ranks. The bits then depend on the number of ranks.
        """
        if torch.is_grad_enabled() and not self._watches_backward:
            self._watches_backward = True
            for parameter in self.module.parameters():
                if parameter.dtype in TRAINABLE:
                    was_trained = parameter.requires_grad
                    parameter.requires_grad_().register_post_accumulate_grad_hook(
                        EnginesHook(self._on_gradient)
                    )
                    parameter.requires_grad_(was_trained)
        self._is_averaging_queued = False
        args, kwargs = opened((args, kwargs), self.device)
        with self._replica.passes.autocast():
            return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Leaves the averaging of `forward`'s gradients to a later backward pass."""
        before, self._averages = self._averages, False
        try:
            yield
        finally:
            self._averages = before

    def _on_gradient(self, _: Tensor) -> None:
        if Now.step:
            return
        self._has_gradient = False
        if self.shards != self._job.world_size:
            raise ValueError("a backward pass of your own needs one shard a rank: use train_step")
        if self._averages and not self._is_averaging_queued:
            self._is_averaging_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def _average(self) -> None:
        self._is_averaging_queued = False
        group = self._replica.group
        parameters = list[Tensor](self.module.parameters())
        used = [slot for slot, parameter in enumerate(parameters) if parameter.grad is not None]
        average_gradients(World(group), parameters, used)
        if self._replica.settings.broadcast_buffers and self._job.world_size > 1:
            in_one_piece(list(self.module.buffers()), group.broadcast)


def _checksum(batch: Any) -> int:
    """A sum over the dense tensors, since their order may differ between ranks."""
    total = 0

    def add(leaf: Any, _: str) -> Any:
        nonlocal total
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            total += _native.checksum(leaf)
        return leaf

    map_leaves(batch, add)
    return total % 2**64


def wrap_distributed_model(
    model: nn.Module, device: str | torch.device = "auto", **options: Any
) -> DataParallel:
    """Moves the model to this rank's device, and wraps it for all ranks."""
    return DataParallel(model, device=device, **options)


def wrap_non_distributed_model(
    model: nn.Module, device: str | torch.device = "auto", **options: Any
) -> DataParallel:
    """Moves the model to the device, and wraps it for this process alone."""
    return DataParallel(model, device=device, distributed=False, **options)
