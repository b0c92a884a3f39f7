"""Times Gloo's all-reduce at the given byte counts, as `isotrain bench allreduce` does."""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist

BATCHES = 9
BATCH_SECONDS = 0.02


def seconds_a_call(values: torch.Tensor, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(values)
    slowest = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def main() -> None:
    dist.init_process_group("gloo")
    for size in map(int, sys.argv[1:]):
        values = torch.zeros(size // 4)
        calls = max(3, int(BATCH_SECONDS / seconds_a_call(values, 5)))
        median = statistics.median(seconds_a_call(values, calls) for _ in range(BATCHES))
        if dist.get_rank() == 0:
            print(json.dumps({"bytes": size, "microseconds": median * 1e6}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
