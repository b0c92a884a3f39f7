"""Layers that look at the samples of all shards. They need one shard a rank."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from . import _checks as check
from . import _native
from ._job import job_for


def all_gather(tensor: Tensor, *, name: str = "all_gather") -> Tensor:
    """Joins all ranks' rows, whose counts may differ. A row gets every rank's gradient for it.

    In a step, it needs `cross_shard=True`. Messages about it give the `name`.
    """
    check.instance("tensor", tensor, Tensor)
    return _native.all_gather(job_for("all_gather"), check.instance("name", name, str), tensor)


class SyncBatchNorm(_BatchNorm):
    """Batch norm with the statistics of all shards together, on any device.

    Shards may have any number of samples, or none. In evaluation it is plain batch norm.
    """

    name = "SyncBatchNorm"

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"`{self.name}` needs samples and channels, not {list(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        running, momentum = None, self.momentum or 0.0
        if (
            self.running_mean is not None
            and self.running_var is not None
            and self.track_running_stats
        ):
            running = self.running_mean, self.running_var
            assert self.num_batches_tracked is not None
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / int(self.num_batches_tracked)
        affine = None
        if self.affine:
            affine = self.weight, torch.zeros_like(self.weight) if self.bias is None else self.bias
        job = job_for(f"`{self.name}`")
        return _native.sync_batch_norm(
            job, self.name, input, (running, affine), (momentum, self.eps)
        )

    @classmethod
    def convert(cls, module: nn.Module) -> nn.Module:
        """Replaces every batch norm in the module, and keeps its parameters and buffers."""
        for name, child in check.instance("module", module, nn.Module).named_children():
            setattr(module, name, cls.convert(child))
        plain = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
        # A subclass may do more, such as an activation.
        if not isinstance(module, plain) or type(module).forward not in {
            one.forward for one in plain
        }:
            return module
        settings: Any = module.eps, module.momentum, module.affine, module.track_running_stats
        layer = cls(module.num_features, *settings).train(module.training)
        layer._parameters, layer._buffers = module._parameters, module._buffers
        return layer


class MinibatchStdDev(nn.Module):
    """StyleGAN2's layer, which adds `channel_groups` channels that say how varied the batch is.

    With `sync_std`, it compares a window of `sync_groups` rows of the global batch.
    """

    name = "MinibatchStdDev"

    def __init__(
        self,
        group_size: int = 4,
        channel_groups: int = 1,
        *,
        sync_std: bool = False,
        sync_groups: int | None = None,
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        self.group_size = check.whole("group_size", group_size)
        self.channel_groups = check.whole("channel_groups", channel_groups)
        self.sync_std = bool(sync_std)
        self.sync_groups = None if sync_groups is None else check.whole("sync_groups", sync_groups)
        self.eps = check.number("eps", eps)

    def forward(self, input: Tensor) -> Tensor:
        job = job_for(f"`{self.name}`") if self.sync_std else None
        return _native.minibatch_std_dev(job, check.instance("input", input, Tensor), self)


def name_cross_shard_layers(model: nn.Module) -> bool:
    """Gives them their places in the model, for messages. Says whether any talks across shards."""
    found = False
    for name, layer in model.named_modules():
        if isinstance(layer, SyncBatchNorm | MinibatchStdDev):
            layer.name = name or layer.name
            found |= isinstance(layer, SyncBatchNorm) or layer.sync_std
    return found
