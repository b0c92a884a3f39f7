"""The data-parallel wrapper."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from . import _checks as check
from ._averaging import average_gradients, in_one_piece
from ._collate import opened
from ._context import Now, follow_torch
from ._errors import Error
from ._job import connect, ending_the_job_on_error, job_for, of_rank_0, warn
from ._layers import name_cross_shard_layers
from ._lent import has_torch_group
from ._loader import DataLoader
from ._metrics import Metric, joined_metrics
from ._modes import Modes
from ._native import Job, Net, ShardedBatch, run
from ._step_guard import refusing_collectives_in_steps
from ._steps import Steps, Values, as_outputs

PRECISIONS = {"full": None, "fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def check_module(name: str, module: object) -> nn.Module:
    """Takes off another library's wrapper, which would average the gradients a second time."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    return check.instance(name, module, nn.Module, "an nn.Module")


class DataParallel(nn.Module):
    """A module that all ranks train together. Wrapping gives every rank rank 0's weights.

    Each batch is cut into `shards` logical replicas, by default one a rank. With that number fixed,
    `train_step` gives the same bits on any number of ranks. The steps are the module's own
    `train_step` and `val_step`, or else `step(module, batch)`.

    `device` is a name as the command takes it. By default the module stays where it is.
    `cross_shard` lets a step call isotrain's collectives, which needs one shard a rank. The other
    keywords are the keys of a recipe's `[train]`.
    """

    def __init__(
        self,
        module: nn.Module,
        shards: int | None = None,
        *,
        step: Callable[..., Any] | None = None,
        device: str | torch.device | None = None,
        seed: int = 0,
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
    ) -> None:
        super().__init__()
        self.module = check_module("module", module)
        self.training = self.module.training
        self._job = job_for("DataParallel") if distributed else Job.single()
        self.shards = self._job.world_size if shards is None else check.whole("shards", shards)
        self._options = SimpleNamespace(
            shards=self.shards,
            seed=check.whole("seed", seed, 0, 2**64 - 1),
            threads=check.whole("threads", threads, 1, 1024),
            precision=check.one_of("precision", precision, PRECISIONS),
            on_non_finite=check.one_of("on_non_finite", on_non_finite, ["stop", "skip"]),
            reduce=check.one_of("reduce", reduce, ["tree", "native"]),
            deterministic=check.instance("deterministic", deterministic, bool),
            broadcast_buffers=check.instance("broadcast_buffers", broadcast_buffers, bool),
            bucket_cap_mb=check.number("bucket_cap_mb", bucket_cap_mb, positive=True),
            dim=check.whole("dim", dim, 0),
            cross_shard=name_cross_shard_layers(self.module) or bool(cross_shard),
            foreign_collectives=False,
        )
        if device is not None:
            if not isinstance(device, str | torch.device):
                raise check.wrong_type("device", "a name such as 'cuda'", device)
            self.module.to(self._job.device(str(device)))
        self._steps = Steps(self.module, step)
        self._steps.is_ranks_only_shard = self.shards == self._job.world_size
        self.device = self._steps.variables.device
        if distributed:
            connect(self.device)
        is_plain_ddp = has_torch_group() and self._steps.is_ranks_only_shard
        if not is_plain_ddp and any(type(one) is nn.SyncBatchNorm for one in self.module.modules()):
            warn("torch's SyncBatchNorm sees one shard: use isotrain.SyncBatchNorm.convert")
        self._net: Net | None = None
        self._has_gradient = self._watches_backward = self._is_averaging_queued = False
        self._averages = True
        self._native()

    def _native(self) -> Net:
        """Wraps again if the last run failed, or if steps can now call other collectives."""
        may_call_torch = has_torch_group() and self.shards == self._job.world_size
        is_foreign = may_call_torch or self._steps.updates_itself
        if self._net is None or is_foreign != self._options.foreign_collectives:
            finished = self._net.step() if self._net else 0
            self._options.foreign_collectives = is_foreign
            self._steps.crosses_shards = is_foreign or self._options.cross_shard
            self._net = Net(self._job, self._steps, self._steps.variables.listed(), self._options)
            self._net.set_step(finished)
        return self._net

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a DataParallel cannot be copied or pickled, but its `module` can")

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        refusing = refusing_collectives_in_steps(self.shards, self._job.world_size)
        with refusing, ending_the_job_on_error():
            yield
        follow_torch()

    def _run(self, plan: object) -> tuple[Values | None, tuple[int, float] | None]:
        if self._steps.updates_itself and self.shards != self._job.world_size:
            raise ValueError(
                f"manual_optimization needs one shard a rank\nhint: use --nproc {self.shards}"
            )
        options = self._options
        if self._steps.updates_itself and options.precision == "fp16":
            raise ValueError("manual_optimization cannot scale the loss for fp16: use bf16")
        if self._steps.updates_itself and options.on_non_finite == "skip":
            raise ValueError("manual_optimization cannot skip an update that the step has made")
        try:
            with self._stepping():
                return run(self._native(), plan)
        except BaseException:
            # The engine does not give it back.
            self._net = None
            raise

    @property
    def iter(self) -> int:
        """The finished training steps, which seed the next. Set it when you resume a loop."""
        return self._native().step()

    @iter.setter
    def iter(self, finished: int) -> None:
        self._native().set_step(check.whole("iter", finished, 0))

    def batches(self, loader: DataLoader, *, training: bool = True) -> Iterator[ShardedBatch]:
        """The loader's next epoch for `train_step` or `val_step`, in this rank's shards."""
        own = check.instance("loader", loader, DataLoader, "an isotrain.DataLoader")._for(training)
        data = f"epoch {own.epoch * training} of {own._open().loading.describe()}"
        if data != (first := of_rank_0(self._job, data)):
            raise Error(f"the ranks' data differs: rank 0 has {first}, and this one {data}")
        if training:
            loader.epoch += 1
        else:
            own.epoch = 0
        return own._epoch(self._native().batches)

    def train_step(
        self,
        batch: Any,
        *,
        phase: str = "train",
        trains: Sequence[str] | None = None,
        last: bool = True,
    ) -> dict[str, Any]:
        """Leaves the gradient of a batch in each parameter's `grad`. Step an optimizer next.

        `batch` is from `batches`, or else the global batch, the same on every rank. With `trains`,
        only parameters whose names start so get a gradient. A step of several phases, as a GAN's,
        ends with its `last`. It returns all shards' `loss`, `log_vars` and `num_samples`.
        """
        prefixes = None if trains is None else check.strings("trains", trains)
        with self._stepping():
            values = self._native().train_step(
                batch, (check.instance("phase", phase, str), prefixes), bool(last)
            )
        self._has_gradient = True
        return as_outputs(values)

    def val_step(self, batch: Any) -> dict[str, Any]:
        """Like `train_step`, in evaluation mode and without gradients."""
        with self._evaluating():
            return as_outputs(self._native().val_step(batch))

    def evaluate(self, loader: DataLoader, *, metrics: Iterable[Metric] = ()) -> dict[str, float]:
        """A `Runner`'s validation, without training. All ranks get its values."""
        own = check.instance("loader", loader, DataLoader, "an isotrain.DataLoader")._for(False)
        computed = joined_metrics(metrics)
        loading, reading = own._open()
        with reading(), self._evaluating():
            (logged, _), outputs = self._native().evaluate(loading)
            scores = [pair for one in computed if self._job.rank == 0 for pair in one(outputs)]
            return dict(logged) | dict(of_rank_0(self._job, scores))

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
        self._native().save(check.path("path", path))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module on this rank's own inputs, on its device.

        As under PyTorch's DDP, a backward pass from the result averages the gradients over the
        ranks. The bits then depend on the number of ranks.
        """
        if torch.is_grad_enabled() and not self._watches_backward:
            self._watches_backward = True
            for parameter in self.module.parameters():
                if parameter.is_floating_point():
                    was_trained = parameter.requires_grad
                    parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
                    parameter.requires_grad_(was_trained)
        self._is_averaging_queued = False
        args, kwargs = opened((args, kwargs), self.device)
        if kind := PRECISIONS[self._options.precision]:
            with torch.autocast(self.device.type, kind):
                return self.module(*args, **kwargs)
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
        average_gradients(self._job, self.module.parameters())
        if self._options.broadcast_buffers and self._job.world_size > 1:
            in_one_piece(list(self.module.buffers()), self._job.broadcast)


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
