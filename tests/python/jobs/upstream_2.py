"""One process of mmengine's own runner under DDP on Gloo: upstream_2.py CONFIG WORK_DIR OPTION...

With REPLAY, each step gets the batch and the generators that isotrain's shard had. It first checks
that upstream's sampler has chosen the same samples.
"""

import argparse
import os
import sys

import config_probes
import reference_sync_bn
import torch
from mmengine.config import Config, DictAction
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner


def samples_of(batch):
    """RTMDet's random crop may leave no box, and its data set then draws another sample."""
    names = [sample.metainfo.get("img_path") for sample in batch["data_samples"]]
    return len(names) if "rtmdet" in sys.argv[1] else names


class OnTheCpu(Runner):
    def wrap_model(self, _, model):
        wrapped = MMDistributedDataParallel(
            reference_sync_bn.convert(model), broadcast_buffers=False
        )
        step = wrapped.train_step

        def replaying(batch, optim_wrapper):
            recorded = config_probes.replay(model, self.iter, self.rank)
            assert samples_of(recorded) == samples_of(batch), (self.iter, self.rank)
            return step(recorded, optim_wrapper)

        if "REPLAY" in os.environ:
            wrapped.train_step = replaying
        return wrapped

    def load_or_resume(self):
        super().load_or_resume()
        if self.rank == 0:
            torch.save(self.model.module.state_dict(), f"{self.work_dir}/initial.pt")


parser = argparse.ArgumentParser()
parser.add_argument("options", nargs="*", action=DictAction)
cfg = Config.fromfile(sys.argv[1])
cfg.merge_from_dict({"work_dir": sys.argv[2], "launcher": "pytorch"})
cfg.merge_from_dict({"randomness.seed": 0, "randomness.diff_rank_seed": False})
cfg.merge_from_dict(parser.parse_args(sys.argv[3:]).options)
if cfg.optim_wrapper.get("type") == "AmpOptimWrapper":
    assert cfg.optim_wrapper.pop("dtype") == "float32"
    cfg.optim_wrapper.pop("loss_scale", None)
    cfg.optim_wrapper.type = "OptimWrapper"
if cfg.get("default_scope") == "mmpretrain":
    for loader in filter(None, [cfg.train_dataloader, cfg.get("val_dataloader")]):
        loader.setdefault("collate_fn", {"type": "default_collate"})
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo")
runner = OnTheCpu.from_cfg(cfg)
runner.train()
if runner.rank == 0:
    torch.save(runner.model.module.state_dict(), f"{runner.work_dir}/final.pt")
