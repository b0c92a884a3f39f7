"""The data-parallel wrapper."""

import copy
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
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
from .metrics import Metrics, MetricsGiven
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
    """Wraps a module so that all ranks train it together, in place of PyTorch's DDP.

    Wrapping gives every rank rank 0's weights. Each batch is cut into `shards` logical replicas.
    With that number fixed, `train_step` gives the same bits on any number of ranks.

    Args:
        module: The model. A wrapper of torch's, such as DDP, is taken off.
        shards: The logical replicas that share a batch, as GPUs do under DDP. It is also the
            most ranks that can train. By default there is one for each rank.
        step: A function of the module and one shard's batch, which returns the mean loss or a
            dict with `loss`. By default it is the module's `train_step` method.
        val_step: The validation step, for a module without that method. By default, `step`.
        device: `"cpu"`, `"cuda"`, `"auto"`, or another name that the command takes. By default
            the module stays where it is.
        seed: Decides dropout and other draws in a step. By default it is the one that rank 0 has
            given `torch.manual_seed`.
        threads: torch's threads on each rank. Their number changes the rounding.
        precision: `"full"` (or `"fp32"`), or `"bf16"` or `"fp16"` for mixed precision. `"fp16"`
            scales the loss, and skips steps that overflow.
        on_non_finite: On a NaN or infinite loss or gradient, `"stop"` raises `NonFiniteError`,
            and `"skip"` skips the step.
        reduce: `"tree"` adds the shards' gradients in a fixed order. `"native"` leaves the order
            to Gloo or NCCL and holds less memory, but the bits then depend on the ranks.
        deterministic: With `False`, a GPU uses its fastest kernels, and no two runs give the
            same bits. The CPU is not affected.
        broadcast_buffers: With `False`, each shard keeps its own buffers, such as batch norm's
            statistics, and does not take shard 0's at each step.
        bucket_cap_mb: The size in MiB of the flat buckets that hold gradients.
        dim: The dimension along which a batch holds its samples.
        cross_shard: Lets a step call collectives, whose world is then the shards. isotrain's
            synchronised layers, such as `SyncBatchNorm`, turn it on by themselves.
        distributed: With `False`, this process trains the module alone.
        fast_kernels: The steps use isotrain's CPU kernels where those are faster than torch's.
            They round differently.

    Attributes:
        module: The wrapped model.
        shards: The number of shards.
        device: The device that the model is on.

    Examples:
        >>> def step(model, batch):
        ...     return model(batch).mean()
        >>> model = torch.nn.Linear(1, 1)
        >>> net = isotrain.DataParallel(model, shards=2, step=step)
        >>> outputs = net.train_step(torch.tensor([[1.0], [2.0], [3.0], [4.0]]))
        >>> outputs["num_samples"], model.weight.grad
        (4, tensor([[2.5000]]))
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
        """Returns the number of training steps in an epoch, for sizing a schedule.

        Use it in place of `len` of torch's loader, which counts one process's batches.

        Args:
            loader: The training loader, isotrain's or torch's.
        """
        own = copy.copy(as_loader("loader", loader, training=True))
        own._training = True
        own._source = own._make(self._consumer())
        return len(own)

    def batches(self, loader: AnyLoader, *, training: bool = True) -> Iterator[ShardedBatch]:
        """Returns the batches of the loader's next epoch, for a loop without a `Run`.

        Args:
            loader: isotrain's or torch's.
            training: With `False`, the batches are for `val_step`, and have each sample once.

        Returns:
            An iterator over the steps. Each item holds this rank's shards of one batch.
        """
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

        It runs the step and the backward pass for each shard, and averages over all shards. Until
        the update, or `zero_grad`, the gradients of further calls are added to the result.

        Args:
            batch: One from `batches` or `Run.batches`, or else the global batch, the same on
                every rank.
            phase: The name of this part of a step that has several, as a GAN's does. The step
                function gets it if it has an argument named `phase`.
            trains: Only parameters whose names start with one of these get a gradient.
            last: Whether this phase ends the step. Within a `Run`, the next batch ends it.

        Returns:
            A dict of `loss`, `log_vars` and `num_samples` over all shards, as Python numbers.

        Raises:
            NonFiniteError: The loss or the gradient is NaN or infinite, and is not to be skipped.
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
        """Runs the validation step on a batch, in evaluation mode and without gradients.

        Args:
            batch: One from `batches` with `training=False`, or else the global batch, the same
                on every rank.

        Returns:
            A dict of `loss`, `log_vars` and `num_samples` over all shards, as Python numbers.
        """
        with self._evaluating():
            return as_outputs(self._replica.validate(self._shards_of(batch)))

    def evaluate(
        self, loader: AnyLoader | Mapping[str, AnyLoader], *, metrics: MetricsGiven = ()
    ) -> dict[str, float]:
        """Validates as a `Runner` does, without training. Every rank calls it.

        Args:
            loader: A validation loader, or a dict of them by name. The values of a dict's loaders
                are called `NAME/VALUE`.
            metrics: Functions from all the steps' `outputs` to a dict of numbers, or objects of
                torchmetrics. In a dict of metrics, the keys name the values.

        Returns:
            On all ranks, the mean loss, the means of `log_vars`, and the metrics, by name.
        """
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
        """Returns each sample's output, once and in order, on the CPU.

        Every rank calls it, and gets the whole list.

        Args:
            loader: isotrain's or torch's.
            step: A function of the module and a batch. By default it is the module's
                `predict_step`, or else the `outputs` of the validation step. Its tensors, arrays
                and lists have a row or an item for each sample, within any dicts and tuples.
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
        """Has rank 0 write the weights as safetensors, if all ranks have the same.

        Args:
            path: The file to write. Every rank must make the call.
        """
        self._steps.variables.check_unchanged()
        path, trial = check.path("path", path), _native.Trial.current()
        if trial and not Path(path).absolute().is_relative_to(trial.folder):
            warn(f"{path} is not written, since this is only a check or a replay")
        else:
            self._replica.save(path)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module on this rank's own inputs, on its device.

        As under PyTorch's DDP, a backward pass from the result averages the gradients over the
        ranks. That needs one shard a rank, and the bits then depend on the number of ranks.

        Args:
            *args: The module's arguments. Their tensors are moved to its device.
            **kwargs: The module's keywords, which are moved too.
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
        """In its `with` block, leaves the averaging of gradients to a later backward pass.

        It is DDP's `no_sync`, for backward passes from `forward`. `train_step` does not need it.
        """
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
    """Moves the model to this rank's device, and wraps it in a `DataParallel` for all ranks.

    Args:
        model: The model.
        device: `"cpu"`, `"cuda"` or another name. `"auto"` takes a GPU if there is one.
        **options: Keywords of `DataParallel`, such as `shards` and `step`.

    Examples:
        >>> net = isotrain.wrap_distributed_model(torch.nn.Linear(2, 1), "cpu", shards=4)
        >>> net.shards, net.device.type
        (4, 'cpu')
    """
    return DataParallel(model, device=device, **options)


def wrap_non_distributed_model(
    model: nn.Module, device: str | torch.device = "auto", **options: Any
) -> DataParallel:
    """Moves the model to the device, and wraps it in a `DataParallel` for this process alone.

    Args:
        model: The model.
        device: `"cpu"`, `"cuda"` or another name. `"auto"` takes a GPU if there is one.
        **options: Keywords of `DataParallel`, such as `shards` and `step`.

    Examples:
        >>> net = isotrain.wrap_non_distributed_model(torch.nn.Linear(2, 1), "cpu")
        >>> net.shards
        1
    """
    return DataParallel(model, device=device, distributed=False, **options)
