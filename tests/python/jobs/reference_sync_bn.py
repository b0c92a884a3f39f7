"""Synchronised batch norm for DDP on the CPU, where torch refuses its own. It is an oracle."""

import torch
from torch.distributed.nn.functional import all_gather


class ReferenceSyncBatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    """Plain batch norm on the whole batch, of which each process keeps its own rows."""

    def _check_input_dim(self, x):
        pass

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        whole = super().forward(torch.cat(all_gather(x.contiguous())))
        return whole.split(len(x))[torch.distributed.get_rank()].clone()


def convert(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.SyncBatchNorm):
            layer.__class__ = ReferenceSyncBatchNorm
    return model
