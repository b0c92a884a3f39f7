"""ddp_restarts INTERVAL FOLDER: trains ResNet-18 with DDP for ever, from its last checkpoint."""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from peers.models import build

BATCH_SIZE = 32


def parts() -> tuple[nn.Module, torch.optim.Optimizer, tuple[Tensor, Tensor]]:
    """The model, its optimizer, and images with their labels."""
    torch.manual_seed(0)
    model = build("resnet18", 10)
    model = model.to(memory_format=torch.channels_last)
    data = torch.randn(10 * BATCH_SIZE, 3, 64, 64), torch.randint(10, (10 * BATCH_SIZE,))
    return model, torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True), data


def note_step(folder: Path, step: int) -> None:
    with (folder / "steps").open("a") as file:
        print(step, time.time(), os.getpid(), file=file)


def main() -> None:
    interval, folder = int(sys.argv[1]), Path(sys.argv[2])
    # torchrun keeps its store, in which the last start has left its addresses.
    store, rank, ranks = next(rendezvous("env://"))
    store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    model, optimizer, (images, labels) = parts()
    done, checkpoint = 0, folder / "checkpoint.pt"
    if checkpoint.exists():
        done, weights, state = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    net = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in itertools.count(done + 1):
        own = torch.randint(len(labels), (BATCH_SIZE // ranks,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images[own]), labels[own]).backward()  # type: ignore[no-untyped-call, unused-ignore]
        optimizer.step()
        note_step(folder, step)
        if rank == 0 and step % interval == 0:
            torch.save([step, model.state_dict(), optimizer.state_dict()], folder / "partial.pt")
            (folder / "partial.pt").rename(checkpoint)


if __name__ == "__main__":
    main()
