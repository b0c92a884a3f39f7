"""python_resnet50.py RECIPE OUT DEVICE BACKEND: the peers' own model, compiled, in `Runner`."""

import sys
import tomllib
from pathlib import Path

import isotrain
import torch
from peers.models import build
from python_lenet import step


def main() -> None:
    file, out, device, backend = sys.argv[1:]
    recipe = tomllib.loads(Path(file).read_text())
    train, data = recipe["train"], recipe["data"]
    images = isotrain.ImageData(
        **{key: data[key] for key in ["root", "size", "mean", "std"]},
        val_share=0,
        train_transforms=[{"type": "random_resized_crop"}, {"type": "flip"}],
    )
    model = build(recipe["model"]["name"], len(images.classes))
    model = model.to(memory_format=torch.channels_last)
    model.compile(backend=backend)
    runner = isotrain.Runner(
        model,
        isotrain.SGD(**recipe["optimizer"]),
        step=step,
        device=device,
        precision=train["precision"],
        deterministic=train["deterministic"],
        max_iters=train["steps"],
        checkpoint_every=train["steps"],
        log_every=recipe["log"]["every_steps"],
        work_dir=out,
    )
    runner.run(isotrain.DataLoader(images.train, train["batch_size"], num_workers=data["workers"]))


if __name__ == "__main__":
    main()
