"""python_resnet18.py SHARDS [--fast-kernels] FOLDER: `peers.ddp_restarts` in a `Runner`."""

import sys
from pathlib import Path

import isotrain
import torch
from peers.ddp_restarts import BATCH_SIZE, note_step, parts
from torch import Tensor, nn


def step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


class NotingSteps(isotrain.Hook):
    def after_train_iter(self, runner: isotrain.Runner) -> None:
        note_step(Path(sys.argv[-1]), runner.iter + 1)


def main() -> None:
    model, optimizer, data = parts()
    runner = isotrain.Runner(
        model,
        optimizer,
        step=step,
        shards=int(sys.argv[1]),
        max_iters=10**6,
        checkpoint_every=1000,
        work_dir=Path(sys.argv[-1], "run"),
        hooks=[NotingSteps()],
        fast_kernels="--fast-kernels" in sys.argv,
    )
    runner.run(isotrain.DataLoader(torch.utils.data.TensorDataset(*data), BATCH_SIZE))


if __name__ == "__main__":
    main()
