"""python_lenet.py RECIPE OUT: trains the peers' own LeNet through `isotrain.Runner`."""

import sys
import tomllib
from pathlib import Path

import isotrain
import torch
from peers.models import LeNet
from torch import Tensor, nn


def step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    images, labels = batch
    return nn.functional.cross_entropy(model(images.to(memory_format=torch.channels_last)), labels)


def main() -> None:
    recipe = tomllib.loads(Path(sys.argv[1]).read_text())
    train, keys = recipe["train"], ["lr", "momentum", "nesterov", "weight_decay"]
    data = isotrain.ImageData(**{key: recipe["data"][key] for key in ["root", "mean", "std"]})
    runner = isotrain.Runner(
        LeNet(len(data.classes)).to(memory_format=torch.channels_last),
        isotrain.SGD(**{key: recipe["optimizer"][key] for key in keys}),
        step=step,
        max_iters=train["steps"],
        checkpoint_every=train["steps"],
        log_every=recipe["log"]["every_steps"],
        fingerprints=recipe["log"]["fingerprints"],
        work_dir=sys.argv[2],
    )
    runner.run(isotrain.DataLoader(data.train, train["batch_size"]))


if __name__ == "__main__":
    main()
