"""Runs a resolved recipe's forward and backward passes alone, and prints the images a second.

There is no loader, no exchange between the ranks and no optimizer.
"""

import argparse
import json
import tempfile
import time
import tomllib
from pathlib import Path

import torch
import torch.distributed as dist

from peers.ddp_train import open_dataset
from peers.models import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--channels-last", action="store_true")
    args = parser.parse_args()
    recipe = tomllib.loads(args.recipe.read_text())
    train, warm_up = recipe["train"], recipe["log"]["every_steps"]
    layout = torch.channels_last if args.channels_last else torch.contiguous_format

    dist.init_process_group("gloo")
    torch.set_num_threads(train["threads"])
    with tempfile.TemporaryDirectory() as scratch:
        dataset = open_dataset(recipe["data"], Path(scratch))
    samples = [dataset[index] for index in range(train["batch_size"] // dist.get_world_size())]
    images, labels = torch.utils.data.default_collate(samples)
    images = images.to(memory_format=layout)
    model = build(recipe["model"]["name"], len(dataset.classes)).to(memory_format=layout)

    def images_a_second(steps: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
        return steps * len(samples) / (time.perf_counter() - start)

    images_a_second(warm_up)
    slowest = torch.tensor(images_a_second(train["steps"] - warm_up))
    dist.all_reduce(slowest, dist.ReduceOp.MIN)
    if dist.get_rank() == 0:
        print(json.dumps({"samples_per_s": slowest.item() * dist.get_world_size()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
