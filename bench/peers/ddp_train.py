"""Trains an isotrain run's resolved recipe with PyTorch DDP, and prints the images a second."""

import argparse
import gzip
import itertools
import json
import os
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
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


def endless_batches(
    dataset: Any, batch_size: int, workers: int, pinned: bool
) -> Iterator[list[torch.Tensor]]:
    sampler: DistributedSampler[Any] = DistributedSampler(dataset, drop_last=True)

    # Workers would drain at each epoch's end, and isotrain's loader does not.
    def indices() -> Iterator[list[int]]:
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from BatchSampler(sampler, batch_size, drop_last=True)

    yield from DataLoader(dataset, batch_sampler=indices(), num_workers=workers, pin_memory=pinned)


def batches_from_a_tensor(dataset: Any, batch_size: int) -> Iterator[list[torch.Tensor]]:
    normalize = dataset.transform.transforms[-1]
    images, labels = normalize(dataset.data.unsqueeze(1) / 255), dataset.targets
    for epoch in itertools.count():
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        for chosen in order[dist.get_rank() :: dist.get_world_size()].split(batch_size)[:-1]:
            yield [images.index_select(0, chosen), labels[chosen]]


def choose_kernels(deterministic: bool) -> None:
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--as-tensor", action="store_true", help="transform all data beforehand")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--compile", metavar="BACKEND", help="a back end of torch.compile")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    recipe = tomllib.loads(args.recipe.read_text())
    batch_size, steps = recipe["train"]["batch_size"], recipe["train"]["steps"]
    warm_up = recipe["log"]["every_steps"]

    device, on_gpu = torch.device(args.device), args.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        choose_kernels(recipe["train"]["deterministic"])
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.set_num_threads(recipe["train"]["threads"])
    with tempfile.TemporaryDirectory() as scratch:
        dataset = open_dataset(recipe["data"], Path(scratch))
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    model = build(recipe["model"]["name"], len(dataset.classes))
    model = model.to(device).to(memory_format=layout)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if args.compile:
        model.compile(backend=args.compile)  # type: ignore[no-untyped-call, unused-ignore]
    keys = ["lr", "momentum", "nesterov", "weight_decay"]
    settings = {key: recipe["optimizer"][key] for key in keys}
    optimizer = torch.optim.SGD(model.parameters(), fused=True, **settings)

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.time()

    share = batch_size // dist.get_world_size()
    if args.as_tensor:
        batches = batches_from_a_tensor(dataset, share)
    else:
        batches = endless_batches(dataset, share, args.workers, on_gpu)
    start, is_mixed = now(), recipe["train"]["precision"] == "bf16"
    for step, batch in enumerate(itertools.islice(batches, steps), start=1):
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16) if is_mixed else nullcontext():
            logits = model(images.to(memory_format=layout))
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        if step == warm_up:
            start = now()
    rate = (steps - warm_up) * batch_size / (now() - start)
    if dist.get_rank() == 0:
        print(json.dumps({"samples_per_s": rate, "warm_at": start}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
