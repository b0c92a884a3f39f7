"""Trains one of `own_models` or `gpu_models` with DDP, and prints the samples a second."""

import torch
import torch.distributed as dist
from torch import nn

from peers.own_model_run import Stopwatch, parser, parts
from peers.own_models import BATCHES


def main() -> None:
    args = parser().parse_args()
    model, optimizer, step, data, batch_size = parts(args)
    on_gpu = args.device == "cuda"
    if on_gpu:
        torch.backends.cudnn.benchmark = True
        data = data[0].pin_memory(), data[1].pin_memory()
    dist.init_process_group("nccl" if on_gpu else "gloo")
    net: nn.Module = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if args.compile:
        net.compile(backend=args.compile)
    stopwatch, own = Stopwatch(args), batch_size // dist.get_world_size()
    for number in range(args.steps):
        first = number % BATCHES * batch_size + dist.get_rank() * own
        inputs, targets = (part[first:][:own].to(args.device, non_blocking=True) for part in data)
        optimizer.zero_grad()
        with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
            loss = step(net, (inputs, targets))
        torch.autograd.backward(loss)
        optimizer.step()
        stopwatch.note_step()
    if dist.get_rank() == 0:
        stopwatch.print_speed(batch_size)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
