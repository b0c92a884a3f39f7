"""Trains a resolved recipe under mmengine's runner, and prints the images a second."""

import argparse
import json
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import Tensor

from peers.ddp_train import open_dataset
from peers.models import build


class Classifier(BaseModel):  # type: ignore[misc]
    def __init__(self, net: torch.nn.Module, layout: torch.memory_format) -> None:
        super().__init__()
        self.net, self.layout = net.to(memory_format=layout), layout

    def forward(self, images: Tensor, labels: Tensor, mode: str) -> dict[str, Tensor]:
        logits = self.net(images.to(memory_format=self.layout))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels)}


class Stopwatch(Hook):  # type: ignore[misc]
    def __init__(self) -> None:
        self.steps_ended: list[float] = []

    def after_train_iter(self, *_: Any, **__: Any) -> None:
        self.steps_ended.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--channels-last", action="store_true")
    args = parser.parse_args()
    recipe = tomllib.loads(args.recipe.read_text())
    train, warm_up = recipe["train"], recipe["log"]["every_steps"]
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    settings = {
        key: recipe["optimizer"][key] for key in ["lr", "momentum", "nesterov", "weight_decay"]
    }
    stopwatch = Stopwatch()
    # mmengine would make the group and the wrapper for GPUs.
    torch.distributed.init_process_group("gloo")
    wrapper = {"device_ids": None, "broadcast_buffers": False, "gradient_as_bucket_view": True}
    with tempfile.TemporaryDirectory() as scratch:
        dataset = open_dataset(recipe["data"], Path(scratch))
        runner = Runner(
            Classifier(build(recipe["model"]["name"], len(dataset.classes)), layout),
            scratch,
            train_dataloader={
                "dataset": dataset,
                "batch_size": train["batch_size"] // train["shards"],
                "sampler": {"type": "InfiniteSampler"},
                "collate_fn": {"type": "default_collate"},
                "num_workers": args.workers,
            },
            train_cfg={"by_epoch": False, "max_iters": train["steps"]},
            optim_wrapper={"optimizer": {"type": "SGD", "fused": True, **settings}},
            default_hooks={
                "checkpoint": None,
                "logger": {"type": "LoggerHook", "interval": warm_up},
            },
            custom_hooks=[stopwatch],
            launcher="pytorch",
            cfg={"model_wrapper_cfg": wrapper},
            log_processor={"by_epoch": False},
            log_level="WARNING",
        )
        runner.train()
    timed = stopwatch.steps_ended[warm_up - 1 :]
    if runner.rank == 0:
        print(
            json.dumps(
                {"samples_per_s": (len(timed) - 1) * train["batch_size"] / (timed[-1] - timed[0])}
            )
        )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
