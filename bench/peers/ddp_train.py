"""Trains an isotrain run's resolved recipe with PyTorch DDP, and prints the images a second."""

import argparse
import gzip
import itertools
import json
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

from peers.models import build


def open_dataset(data: dict[str, Any], scratch: Path) -> Any:
    root = Path(data["root"])
    to_input = [transforms.ToTensor(), transforms.Normalize(data["mean"], data["std"])]
    if "size" in data:
        augment = [transforms.RandomResizedCrop(data["size"]), transforms.RandomHorizontalFlip()]
        root = root / "train" if (root / "train").is_dir() else root
        return datasets.ImageFolder(root, transforms.Compose(augment + to_input))
    raw = scratch / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for packed in root.glob("*-ubyte.gz"):
        (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return datasets.FashionMNIST(scratch, transform=transforms.Compose(to_input))


def endless_batches(dataset: Any, batch_size: int, workers: int) -> Iterator[list[torch.Tensor]]:
    sampler: DistributedSampler[Any] = DistributedSampler(dataset, drop_last=True)
    loader = DataLoader(
        dataset,
        batch_size,
        sampler=sampler,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--channels-last", action="store_true")
    args = parser.parse_args()
    recipe = tomllib.loads(args.recipe.read_text())
    batch_size, steps = recipe["train"]["batch_size"], recipe["train"]["steps"]
    warm_up = recipe["log"]["every_steps"]

    dist.init_process_group("gloo")
    torch.set_num_threads(recipe["train"]["threads"])
    with tempfile.TemporaryDirectory() as scratch:
        dataset = open_dataset(recipe["data"], Path(scratch))
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    model = build(recipe["model"]["name"], len(dataset.classes))
    model = model.to(memory_format=layout)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    keys = ["lr", "momentum", "nesterov", "weight_decay"]
    settings = {key: recipe["optimizer"][key] for key in keys}
    optimizer = torch.optim.SGD(model.parameters(), fused=True, **settings)

    batches = endless_batches(dataset, batch_size // dist.get_world_size(), args.workers)
    start = time.perf_counter()
    for step, (images, labels) in enumerate(itertools.islice(batches, steps), start=1):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images.to(memory_format=layout)), labels)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if step == warm_up:
            start = time.perf_counter()
    rate = (steps - warm_up) * batch_size / (time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(json.dumps({"samples_per_s": rate}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
