"""What isotrain's side and DDP's share when they train a user's model: flags, parts and timing."""

import argparse
import json
import os
import time

import torch

from peers import gpu_models, own_models


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser()
    flags.add_argument("model")
    flags.add_argument("steps", type=int)
    flags.add_argument("--warm-up", type=int, default=4, help="the steps that are not timed")
    flags.add_argument("--compile", metavar="BACKEND", help="a back end of torch.compile")
    flags.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    flags.add_argument("--bf16", action="store_true")
    return flags


def parts(args: argparse.Namespace) -> own_models.Parts:
    if args.model not in gpu_models.MODELS:
        return own_models.parts(args.model)
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    return gpu_models.MODELS[args.model](args.device, int(os.environ["WORLD_SIZE"]))


class Stopwatch:
    """Times the steps after the warm-up. It waits for a GPU only at their start and their end."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._finished = 0
        self._times: list[float] = []

    def note_step(self) -> None:
        self._finished += 1
        if self._finished in (self._args.warm_up, self._args.steps):
            if self._args.device == "cuda":
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())

    def print_speed(self, batch_size: int) -> None:
        start, end = self._times
        samples = (self._args.steps - self._args.warm_up) * batch_size
        print(json.dumps({"samples_per_s": samples / (end - start)}))
