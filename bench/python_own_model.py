"""python_own_model.py MODEL STEPS [--fast-kernels]: `peers.ddp_own_model` in a `Runner`."""

import json
import sys

import isotrain
import torch
from peers.own_models import Stopwatch, parts

stopwatch = Stopwatch()


class Timing(isotrain.Hook):
    def after_train_iter(self, runner: isotrain.Runner) -> None:
        stopwatch.note_step()


def main() -> None:
    model, optimizer, step, data, batch_size = parts(sys.argv[1])
    runner = isotrain.Runner(
        model,
        optimizer,
        step=step,
        max_iters=int(sys.argv[2]),
        hooks=[Timing()],
        progress=False,
        fast_kernels="--fast-kernels" in sys.argv,
    )
    runner.run(isotrain.DataLoader(torch.utils.data.TensorDataset(*data), batch_size))
    if runner.rank == 0:
        print(json.dumps({"samples_per_s": stopwatch.steps_per_s() * batch_size}))


if __name__ == "__main__":
    main()
