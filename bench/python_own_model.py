"""The work of `peers.ddp_own_model`, under `isotrain.Runner`."""

import isotrain
from peers.own_model_run import Stopwatch, parser, parts
from torch.utils.data import Subset, TensorDataset


class Timing(isotrain.Hook):
    waits_for_steps = False

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._note_step = stopwatch.note_step

    def after_train_iter(self, runner: isotrain.Runner) -> None:
        self._note_step()


def main() -> None:
    flags = parser()
    flags.add_argument("--fast-kernels", action="store_true")
    flags.add_argument("--fastest", action="store_true", help="allow any of a GPU's kernels")
    args = flags.parse_args()
    model, optimizer, step, data, batch_size = parts(args)
    if args.compile:
        model.compile(backend=args.compile)
    stopwatch = Stopwatch(args)
    runner = isotrain.Runner(
        model,
        optimizer,
        step=step,
        max_iters=args.steps,
        hooks=[Timing(stopwatch)],
        progress=False,
        precision="bf16" if args.bf16 else "full",
        deterministic=not args.fastest,
        fast_kernels=args.fast_kernels,
    )
    # One epoch, as the peer has.
    repeated = [index % len(data[0]) for index in range(args.steps * batch_size)]
    runner.run(isotrain.DataLoader(Subset(TensorDataset(*data), repeated), batch_size))
    if runner.rank == 0:
        stopwatch.print_speed(batch_size)


if __name__ == "__main__":
    main()
