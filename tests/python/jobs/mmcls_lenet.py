"""mmcls_lenet.py DATA OUT CHECKPOINT: MMClassification's own LeNet, data set and config dicts."""

import sys
from functools import partial

import isotrain
import mmcv.parallel
import torch
import torch.distributed as dist
from mmcls.datasets import build_dataset
from mmcls.models import build_classifier

data, out, checkpoint = sys.argv[1:]
# As mmcv's init_dist does. The model then averages its log_vars over this group, inside its step.
dist.init_process_group("gloo")
pipeline = [
    {"type": "Resize", "size": 32},
    {"type": "RandomFlip"},
    {"type": "Normalize", "mean": [33.46], "std": [78.87], "to_rgb": False},
    {"type": "ImageToTensor", "keys": ["img"]},
    {"type": "ToTensor", "keys": ["gt_label"]},
    {"type": "Collect", "keys": ["img", "gt_label"]},
]
train, val = (
    build_dataset(
        {"type": "FashionMNIST", "data_prefix": data, "pipeline": pipeline, "test_mode": test}
    )
    for test in [False, True]
)
torch.manual_seed(0)
head = {"type": "ClsHead", "loss": {"type": "CrossEntropyLoss"}, "cal_acc": True}
backbone = {"type": "LeNet5", "num_classes": 10}
model = build_classifier({"type": "ImageClassifier", "backbone": backbone, "head": head})
runner = isotrain.Runner(
    model,
    {"type": "SGD", "lr": 0.01, "momentum": 0.9, "weight_decay": 0.0001},
    lr_config={"policy": "step", "step": [6]},
    max_epochs=7 if checkpoint else 4,
    work_dir=out,
)


class CheckTheStart(isotrain.Hook):
    def before_run(self, runner):
        saved = torch.load(checkpoint, map_location="cpu")
        assert (runner.epoch, runner.iter) == (5, 5 * len(runner.data_loader))
        for own, name in [
            (model.state_dict(), "state_dict"),
            (runner.optimizer.state_dict()["state"], "optimizer"),
        ]:
            theirs = saved[name].get("state", saved[name])
            torch.testing.assert_close(dict(own), dict(theirs), rtol=0, atol=0)


if checkpoint:
    runner.resume(checkpoint)
    runner.register_hook(CheckTheStart())
collate = partial(mmcv.parallel.collate, samples_per_gpu=64)
loaders = [isotrain.build_dataloader(one, 64, 1, collate_fn=collate) for one in [train, val]]
runner.run(loaders, [("train", 1), ("val", 1)])
dist.destroy_process_group()
