"""Trains a config as mmpretrain's `tools/train.py` does under DDP, but on the CPU."""

import sys
from typing import Any

import torch.distributed as dist
from mmengine.config import Config
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner


class OnTheCpu(Runner):  # type: ignore[misc]
    def wrap_model(self, _: object, model: Any) -> Any:
        return MMDistributedDataParallel(
            model, broadcast_buffers=False, gradient_as_bucket_view=True
        )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    config = Config.fromfile(sys.argv[1])
    config.launcher = "pytorch"
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.collate_fn = {"type": "default_collate"}
    OnTheCpu.from_cfg(config).train()
