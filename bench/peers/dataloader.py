"""Loads photos with PyTorch's DataLoader and torchvision, and prints the images a second."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, io, transforms
from torchvision.transforms import v2

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BATCH_SIZE = 32


def on_pillow(root: Path) -> Any:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return datasets.ImageFolder(root, transforms.Compose(steps))


def on_tensors(root: Path) -> Any:
    """What torchvision advises for speed: its own decoder, and v2 transforms on bytes."""
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    return datasets.ImageFolder(
        root, v2.Compose(steps), loader=lambda path: io.decode_image(path, mode="RGB")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--pipeline", choices=["pillow", "tensors"], required=True)
    parser.add_argument("--seconds", type=float, required=True)
    args = parser.parse_args()
    root = args.root / "train" if (args.root / "train").is_dir() else args.root
    dataset = on_pillow(root) if args.pipeline == "pillow" else on_tensors(root)
    # One endless epoch, so that the workers never drain.
    sampler = RandomSampler(dataset, num_samples=10**9)
    batches = iter(DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=args.workers))

    def rate(seconds: float) -> float:
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            count += len(next(batches)[0])
        return count / (time.perf_counter() - start)

    rate(1)
    print(json.dumps({"samples_per_s": rate(args.seconds)}))


if __name__ == "__main__":
    main()
