"""Repeats isotrain's training with PyTorch DDP on 2 ranks, and compares the weights.

ddp.py FOLDER MODEL NESTEROV TOLERANCE. FOLDER holds start, batches and end safetensors.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from peers.models import build
from safetensors.torch import load_file


def train(rank, folder, name, nesterov, tolerance):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.set_num_threads(1)
    start, batches, end = (
        load_file(folder / f"{part}.safetensors") for part in ["start", "batches", "end"]
    )
    model = build(name, 10).to(batches["images"].dtype)
    model.load_state_dict(start)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    sgd = torch.optim.SGD(
        model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4, nesterov=nesterov
    )
    for images, labels in zip(batches["images"], batches["labels"], strict=True):
        sgd.zero_grad()
        torch.nn.functional.cross_entropy(
            wrapped(images.chunk(2)[rank]), labels.chunk(2)[rank]
        ).backward()
        sgd.step()
    dist.destroy_process_group()
    if rank == 0:
        gaps = {
            key: (value - end[key]).abs().max().item() for key, value in model.state_dict().items()
        }
        worst = max(gaps, key=gaps.get)
        print(f"{name}: the largest difference is {gaps[worst]:.3g}, in {worst}")
        assert all(gap <= tolerance for gap in gaps.values())
        assert all(not torch.equal(start[key], end[key]) for key in start), "nothing was trained"


if __name__ == "__main__":
    folder, name, nesterov, tolerance = sys.argv[1:]
    torch.multiprocessing.spawn(
        train, (Path(folder), name, nesterov == "true", float(tolerance)), 2
    )
